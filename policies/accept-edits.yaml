# For work that you will review afterwards: changes in the workspace are accepted without a prompt.
# Commands still run on a preview first, so each change is on record with its diff, and `sandbox undo` takes it back.
#
# These still ask: protected paths (ask beats allow), the network, git commands that change something, background jobs,
# and links that lead out of the workspace.
version: 1
extends: default

allow:
  - edit: "**"
