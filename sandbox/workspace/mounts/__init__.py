"""What each lane sees: finding hidden and protected paths, and planning and supervising the mounts."""
