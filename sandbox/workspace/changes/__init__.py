"""What a preview changed: found, held, applied and taken back.

A previewed command runs on an overlay. `scan` reads the overlay's upper layer as a list of entries, which say for each
path what stood there and what stands there now (`entries`), and copies the new content out of the command's reach
(`content`). `describe` turns entries into the `Change`s that rules judge and people see. `history` keeps both on disk
until there is an answer. `transaction` applies entries wholly or not at all, and saves what they replace. An undo is
one more transaction, with the entries reversed. `change_store.ChangeStore` is the way in.
"""
