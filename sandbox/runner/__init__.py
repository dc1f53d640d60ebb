"""The resident runner: PID 1 of every lane.

Its code arrives over the stream, so nothing of ours is mounted. It may import only the standard library and its own
modules, and every import is paid for at each start of a lane: no `typing`, `re`, `enum` or `json` at run time.
"""
