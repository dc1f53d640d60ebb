"""Lanes: containers that are started from a mount plan, and the byte streams into them."""
