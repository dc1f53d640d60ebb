# For a throwaway sandbox on a task's image, as `Sandbox.from_image` makes. The whole root file system is writable,
# copy-on-write and private, and commands run as the image's user, which is usually root.
#
# The default policy's rules guard the user's machine, of which there is nothing in such a root, so they do not apply.
# Your own rules do. Every host is denied until a rule allows it:
#
#   extends: task
#   allow:
#     - host: packages.example.com
version: 1
extends: evaluation

root: writable
