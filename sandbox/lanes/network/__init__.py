"""The ways into and out of a lane. A lane has no network of its own: every byte crosses the runner's stream."""
