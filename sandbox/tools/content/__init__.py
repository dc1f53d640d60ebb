"""What is in a file: decoding, paging, matching and outlines. Nothing here opens one."""
