"""A program that does one thing to layers. It runs as root of the image's user namespace.

    layer_program.py PACKAGES OPERATION ARGUMENT...

PACKAGES is the folder that holds our dependencies. The operations are `layer_trees.compare` and those of
`layer_operations`.
"""

import os
import sys

if __name__ == "__main__":
    sys.dont_write_bytecode = True  # It would belong to the image's root.
    sys.path += [os.path.abspath(f"{__file__}/../../../.."), sys.argv[1]]
    try:
        if sys.argv[2] == "compare":
            from sandbox.lanes.roots.layer_trees import compare

            compare(*sys.argv[3:])
        else:
            from sandbox.lanes.roots.layer_operations import OPERATIONS

            OPERATIONS[sys.argv[2]](*sys.argv[3:])
    except OSError as error:
        sys.exit(f"{error.strerror}: {str(error.filename)[-200:]!r}" if error.filename else str(error))
