"""The file system, with no knowledge of workspaces or policies: paths, stamps, locks, atomic writes and diffs."""
