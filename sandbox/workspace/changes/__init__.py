"""What a preview changed: found, held, applied and taken back."""
