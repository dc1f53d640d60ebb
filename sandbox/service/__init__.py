"""The resident service, which keeps a workspace's lanes warm between commands.

`client`, `address` and `wire` are all that a warm call imports. They use only modules that Python has already loaded
or that are written in C, and this file stays empty.
"""
