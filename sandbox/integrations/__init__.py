"""Ways in for agents. Each translates onto the one pipeline, and decides nothing. Importing this loads nothing."""
