"""Images as folders on the host. Read `store.py`, then `unpack.py`."""
