"""What is in a file: decoding, paging, matching and outlines. Pure."""
