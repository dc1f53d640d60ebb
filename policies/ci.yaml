# For runs that nobody watches: it never prompts. Whatever would be asked is denied, with the reason.
# Reading, and tests or builds that change nothing, work as they are. Say what else the job may do:
#
#   extends: ci               # or [accept-edits, ci], to accept any ordinary change
#   allow:
#     - edit: dist/**
#     - bash: npm ci
#     - host: packages.example.com
version: 1
extends: default

prompts: false
