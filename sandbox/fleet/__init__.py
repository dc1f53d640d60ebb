"""Sandboxes on Kubernetes: `sandbox gateway` serves the API, and each sandbox is a pod that runs `sandbox worker`.

Read `protocol.py` and `trust.py` first: what the two say to each other, and why they believe it.
"""
