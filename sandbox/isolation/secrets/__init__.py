"""Keeps the values that a rule's `with` gives a command out of what the command prints."""
