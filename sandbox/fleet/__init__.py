"""Sandboxes on Kubernetes: `sandbox gateway` serves the API, and each sandbox is a pod that runs `sandbox worker`.

Read `worker_protocol.py` and `trust.py` first: what the two say to each other, and why they believe it.

Then the gateway:

    gateway.py         the application of `sandbox serve`, with these parts put in
    forwarding.py      passes a sandbox's requests to its pod
    pod_sandbox.py     one sandbox: reaching its worker, and the fault when that fails
    pod_sandboxes.py   all of them: creating, forking, removing and expiry, and deleting orphans
    pods.py            getting a pod, from a warm pool or new, on a node that answers
    kubernetes_api.py  all that is asked of Kubernetes
    replicas.py        its copies of the workers' audit logs and waiting requests

And the worker: `worker.py` and `worker_routes.py`, and `replicator.py`, which fills those copies.
"""
