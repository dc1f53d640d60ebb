"""The one door to the project's files. No other package opens a path in the workspace on the host."""
