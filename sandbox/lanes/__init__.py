"""Lanes: containers that are started from a mount plan, as the host sees them.

`pool` keeps a sandbox's lanes warm and up to date. `lane` is one running lane, which talks to its runner over a
`stream`. A backend starts it from a `plan`. Nothing here knows the workspace: the pool's owner supplies the plans.

`cache_layers` gives a lane its overlays on package caches, and `cache_store` keeps what lanes download.
"""
