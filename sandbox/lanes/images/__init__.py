"""Images as folders on the host, and the programs that lanes on any image are given.

Read `store.py`, `store_entries.py` and `unpack.py`, then `tools.py`. `pack.py` readies an image for a pod.
"""
