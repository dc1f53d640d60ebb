"""A sandbox's private root: an overlay of an image, frozen layers, and the upper layer that its commands write.

Read `private_root.py`, then `layer_store.py`. A layer's files have the image's owners, so whatever opens them runs in
the image's user namespace: `mount_root.py` mounts the layers, and `layer_program.py` copies, merges and compares them.
"""
