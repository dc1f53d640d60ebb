"""What lanes need when the engine runs in a virtual machine, the **guest**, which sees the host's files on a **share**.

`share_cache` keeps a call from seeing old files there, and `guest_layers` brings a view's writes to the host.
Nothing here needs a call that only Linux has. The runner's side of both is `runner/guest_operations.py`.
"""
