"""Work on the text of a file: paging, replacing and outlining. Nothing here opens a file of the workspace."""
