"""The resident service, which keeps a workspace's lanes warm between commands.

A command line runs `thin_client`, which finds the service's socket through `ipc`, and has `launch` start `daemon` if
none listens there. The daemon takes the sandbox for each call from its `sandbox_pool`.

`thin_client` and `ipc` are all that a warm call imports. They use only modules that Python has already loaded or that
are written in C, and this file imports nothing.
"""
