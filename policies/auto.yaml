# For letting an agent work, and reading one diff at the end: it asks only about what cannot be taken back.
# Edits, builds, local git and background jobs run at once. `sandbox diff` shows what they changed, and
# `sandbox rewind` takes it back.
#
# These still ask: the network, secrets, protected paths, anything outside the workspace, your own tools that act on the
# host, and a change whose earlier content could not be kept.
version: 1
extends: default

defaults:
  mutating: allow
  unknown: allow
  irreversible: ask
