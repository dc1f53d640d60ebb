"""The runner: the first process of every lane, which runs commands and file operations for the host.

Its code arrives over the lane's stream (`boot`), so nothing of ours is mounted. It runs on Python 3.9 or later, and may
import only the standard library and its own modules. Each import slows every start of a lane, so it does without
`typing`, and uses `_signal`, `_socket` and `_thread` rather than their wrappers.

Start reading at `main`, which dispatches the requests that `protocol` describes.
"""
