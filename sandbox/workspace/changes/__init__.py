"""What calls changed: found, held, applied, kept on record and taken back.

Every change ends as a record: a list of entries, which say for each path what stood there and what stands there now
(`entries`), with copies of the old files (`content`). `history` keeps the records and the checkpoints on disk.

- A previewed command runs on an overlay. `scan` reads its upper layer as entries, and copies the new content out of the
  command's reach. `partial` picks what a partial answer applies. `transaction` applies entries wholly or not at all,
  and saves what they replace.
- A command in the write lane, or an agent's own tool, writes for itself. `write_log` makes entries of what was saved
  just before.
- `reversal` gives the net effect of some records. An undo or a rewind is one more transaction, with that reversed.

`describe` turns entries into the `Change`s that rules judge and people see, with `git_effects` (git in its own terms,
read as plain data by `git_state` and `git_objects`) and `generated` (output and packages).
`change_store.ChangeStore` is the way in.
"""
