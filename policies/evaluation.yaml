# For a throwaway workspace, such as one sample of an evaluation: commands run at once, for real, and nobody is asked.
# There is no preview and no undo, so do not use it on work that you want to keep.
#
# What the default policy denies is still denied, and so is all that it would ask about: every host, every path outside
# the workspace, and protected paths.
version: 1
extends: ci

defaults:
  mutating: allow
  unknown: allow
  unclear: allow  # so `bash` rules bind only what a command's text shows. Path and host rules always bind.
  outside: deny   # a command runs without the path, and its result says so

env:
  TMPDIR: /tmp   # so that the file tools find what mktemp makes

limits:
  max_timeout: 1h
