"""What the adapters for Inspect and Harbor share: a task's container, as a throwaway sandbox here or on a server.

`dockerfile.py` names and builds an image, and `compose.py` reads what a task asks of its container.
`sandbox_placement.py` opens a sandbox for that, and `task_sandbox.py` gives it a framework's commands and files.
"""
