# For reviewing and exploring: nothing in the workspace can change, and nothing reaches the network.
# Commands and tools that only read run at once, and may write to the sandbox's own /tmp.
version: 1
extends: default

# Allow rules beat `defaults`. This sets aside those of the layers before this one, such as your own settings.
# A file that extends this one comes after it, so its allow rules apply.
sealed: true

defaults:
  mutating: deny
  unknown: deny   # `preview` would let tests and scripts run; `mutating: deny` then drops whatever they change
  host: deny
