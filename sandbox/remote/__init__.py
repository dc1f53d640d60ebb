"""The client of `sandbox serve`, and the messages that both sides share. It works without the `server` extra."""
