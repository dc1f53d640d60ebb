"""What the host's side needs from its operating system beyond POSIX, so that a port or an audit has one list to read.

`fs/linux.py` and `fs/darwin.py` each have every name below. The first says what each means, and the second how macOS
differs. The type checker, run for both platforms, holds them to the way in which they are used.
"""

import errno
import os
import sys

from sandbox.fs.paths import fold_case

if sys.platform == "darwin":
    from sandbox.fs import darwin as _side
else:
    from sandbox.fs import linux as _side

IGNORES_CASE = _side.IGNORES_CASE
MAX_FOLDER_PATH = _side.MAX_FOLDER_PATH
DeviceSelector = _side.DeviceSelector
FolderWatcher = _side.FolderWatcher
all_attributes = _side.all_attributes
allocate = _side.allocate
attribute = _side.attribute
attribute_names = _side.attribute_names
boot_id = _side.boot_id
can_mark = _side.can_mark
children_of = _side.children_of
clone_file = _side.clone_file
command_line = _side.command_line
copy_range = _side.copy_range
copy_user_attributes = _side.copy_user_attributes
descriptor_path = _side.descriptor_path
exchange = _side.exchange
file_time_boundary = _side.file_time_boundary
has_landlock = _side.has_landlock
identity = _side.identity
is_handle = _side.is_handle
is_opaque = _side.is_opaque
is_written_or_locked = _side.is_written_or_locked
make_read_only_for_thread = _side.make_read_only_for_thread
memory_file = _side.memory_file
mount_types = _side.mount_types
open_descriptors = _side.open_descriptors
open_handle = _side.open_handle
own_cgroups = _side.own_cgroups
peer_credentials = _side.peer_credentials
pinned = _side.pinned
process_name = _side.process_name
real_folder = _side.real_folder
real_path = _side.real_path
remote_mounts = _side.remote_mounts
reserve_inode = _side.reserve_inode
resize_pipe = _side.resize_pipe
session_folder = _side.session_folder
set_attribute = _side.set_attribute
start_writeback = _side.start_writeback
sync_data = _side.sync_data
sync_file = _side.sync_file
sync_file_system = _side.sync_file_system
umask = _side.umask
usable_cpus = _side.usable_cpus
user_attributes = _side.user_attributes
writers_and_lockers = _side.writers_and_lockers


def caseless(path: str) -> str:
    """The path as it is compared with another: folded where the file system ignores case, and otherwise as it is."""
    return fold_case(path) if IGNORES_CASE else path


def rename_to_free_name(source: str, target: str) -> None:
    """Rename, but raise `FileExistsError` rather than overwrite."""
    if _side.rename_exclusively(source, target):
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # The name is taken, it is a folder, or the file system has no links.
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.rename(source, target)
    else:
        os.unlink(source)
