"""`PrivateRoot`: one sandbox's root file system, and the snapshots that fork, checkpoint and rewind are made of.

Theory of operation. Commands write only the **upper** layer. A **snapshot** is a list of layers that nothing writes any
more, topmost first, which lies over the image. To take one, the lanes are ended and the upper layer joins that list as
it is, whatever its size. While jobs run, their lane cannot be ended, so the upper layer is copied instead.

The kernel takes a limited number of layers, and looks a missing name up in each. So whenever `MERGED_AT_ONCE` layers of
one level lie on top, they are merged into one of the next level, and a list grows with the logarithm of its history.

`root.json` says what the root is, and is replaced in one step. Layers are held before it names them and let go after,
so a kill at any moment leaves a whole root.
"""

from __future__ import annotations

import json
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import IO, Any

import platformdirs

from sandbox.errors import SandboxError, SetupError
from sandbox.fs import nofollow, stored
from sandbox.fs.files import try_lock
from sandbox.lanes.backends.user_namespace import output_of
from sandbox.lanes.images.store import UnpackedImage
from sandbox.lanes.plan import RootMount
from sandbox.lanes.roots.layer_store import HeldLayers, level_of, remove_unheld
from sandbox.lanes.scratch import CLOSED

VERSION = 1
MERGED_AT_ONCE = 16

_MOUNT = Path(__file__).with_name("mount_root.py")
_LAYERS = Path(__file__).with_name("layer_program.py"), Path(platformdirs.__file__).parent.parent
_STATE = "root.json"

Snapshot = list[str]


@dataclass(slots=True)
class _State:
    upper: str
    layers: Snapshot = field(default_factory=list)
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    """Those that are kept, by name."""
    sizes: dict[str, int | None] = field(default_factory=dict)
    """The bytes in each layer that this root made itself, once they are measured."""


class PrivateRoot:
    """Thread-safe. But no call may be running while a snapshot is taken, compared or restored."""

    def __init__(self, folder: Path, image: UnpackedImage, workdir: str, *, durable: bool) -> None:
        """Open the root in `folder`, or start one there. It takes over `image`.

        Unless it is `durable`, nothing waits for the disk, and a crash of the machine may damage its files.
        """
        self.image, self.workdir, self.durable = image, workdir, durable
        self._folder = folder
        self._lock = threading.RLock()
        self._mount: RootMount | None = None
        self._work: str | None = None
        self._mounts_made = 0
        self._removals: list[threading.Thread] = []
        self._closed, self._pid = False, os.getpid()
        with ExitStack() as on_failure:
            on_failure.callback(image.close)
            (folder / "mount").mkdir(parents=True, exist_ok=True)
            if not (lock := try_lock(folder)):
                raise SetupError("This private root is open in another sandbox. Close that one, or fork it.")
            self._open_lock = on_failure.enter_context(lock)
            self._held = HeldLayers(folder / "layers")
            self._state = stored.load(folder / _STATE, _State, VERSION) or _State(self._held.new())
            self._save()
            on_failure.pop_all()

    def mounted(self) -> RootMount:
        """The same value until the layers are switched."""
        self._check_usable()
        with self._lock:
            if self._mount is None:
                self._mount_with("")
            assert self._mount
            return self._mount

    def make_workdir(self) -> None:
        """For a new root: make the work folder if the image lacks it."""
        if not os.path.isdir(self.image.resolve(self.workdir)):
            self._mount_with(self.workdir)

    def usage(self) -> int:
        """The bytes that this sandbox has added to the root as it is now."""
        upper, layers = self._state.upper, self._state.layers
        return self._measure([upper])[0] + self.size_of(layers)

    def size_of(self, layers: Iterable[str]) -> int:
        """The bytes in those of some frozen layers that this root made."""
        with self._lock:
            sizes = self._state.sizes
            own = [layer for layer in layers if layer in sizes]
            if unknown := [layer for layer in own if sizes[layer] is None]:
                sizes.update(zip(unknown, self._measure(unknown), strict=True))
            return sum(sizes[layer] or 0 for layer in own)

    # Snapshots

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        return self._state.snapshots

    @property
    def layers(self) -> Snapshot:
        """All that lies between the upper layer and the image."""
        return self._state.layers

    @property
    def has_written(self) -> bool:
        """Whether the upper layer makes any difference."""
        upper, below, *_ = self._paths([self._state.upper, *self.layers])
        try:
            with os.scandir(upper) as entries:
                return any(entries) or _owner_and_mode(upper) != _owner_and_mode(below)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)

    def take_snapshot(self, name: str, end_lanes: Callable[[], object] | None) -> None:
        """Keep the files as they are now under this name. Without `end_lanes`, the lanes and their jobs go on."""
        self._check_usable()
        written = self.has_written
        if written and end_lanes:
            end_lanes()
        with self._lock:
            state, copy = self._state, []
            if written and end_lanes:
                self._unmount()
                state.sizes[state.upper] = None
                state.layers, state.upper = self._shortened([state.upper, *state.layers]), self._held.new()
            elif written:
                copy = [self._new_layer("copy", [self._held.path(state.upper)])]
            state.snapshots[name] = [*copy, *state.layers]
            self._save()

    def restore(self, name: str) -> None:
        """Become that snapshot, and drop the upper layer. The lanes must have ended."""
        self._check_usable()
        with self._lock:
            self._unmount()
            self._state.layers, self._state.upper = self.snapshots[name], self._held.new()
            self._save()

    def drop_snapshots(self, names: Iterable[str]) -> None:
        with self._lock:
            if [self.snapshots.pop(name) for name in list(names)]:
                self._save()

    def compare(self, old: str, new: str | None, most: int, *, content: bool) -> list[Any]:
        """The rows of `layer_trees.compare` for two snapshots. None is the root as it is, in which nothing may run."""
        self._check_usable()
        now = [*([self._state.upper] if self.has_written else ()), *self.layers]
        stacks = [self.snapshots[old], now if new is None else self.snapshots[new]]
        if stacks[0] == stacks[1]:
            return []
        arguments = [str(most), "yes" if content else "", *(json.dumps(self._paths(stack)) for stack in stacks)]
        output = self.image.namespace.run([*_LAYERS, "compare", *arguments], "compare the root's files")
        return sorted(map(json.loads, output.splitlines()), key=lambda row: row[0].split("/"))

    # Other roots

    def start_from(self, parent: PrivateRoot, name: str) -> None:
        """For a new root: become a snapshot of another on the same image, and share its layers."""
        self._held.share(parent._held, parent.snapshots[name])
        self._state.layers = parent.snapshots[name]
        self._save()

    def send(self, name: str, stream: IO[bytes]) -> None:
        """Write a snapshot for `receive`: all that differs from the image. Calls may run meanwhile."""
        with self._lock:
            if len(layers := self.snapshots[name]) > 1:
                self.snapshots[name] = layers = [self._merged(layers, len(layers))]
        stream.write(b"changed\n" if layers else b"unchanged\n")
        if layers:
            with self.image.namespace.start([*_LAYERS, "pack", self._held.path(layers[0])]) as helper:
                assert helper.stdout
                shutil.copyfileobj(helper.stdout, stream)
                output_of(helper, "read the root's files")

    def receive(self, stream: IO[bytes], room: int) -> None:
        """For a root on the same image, whose lanes have ended: become what `send` wrote, if it fits `room` bytes."""
        with self._lock:
            layers = [] if stream.readline(20) == b"unchanged\n" else [self._held.new()]
            for layer in layers:
                with self.image.namespace.start([*_LAYERS, "unpack", self._held.path(layer), str(room)]) as helper:
                    assert helper.stdin
                    with suppress(BrokenPipeError):
                        shutil.copyfileobj(stream, helper.stdin)
                    output_of(helper, "take in the files")
            self._unmount()
            self._state = _State(self._held.new(), layers)
            self._save()

    def close(self) -> None:
        """Call it once the lanes have ended. Its layers stay until its folder is removed."""
        if os.getpid() != self._pid:
            return
        with self._lock, self._open_lock, self.image:
            if not self._closed:
                self._unmount()
                self._closed = True
                remove_unheld(self._held.keep_only(self._needed()))
                for thread in self._removals:
                    thread.join()

    def _check_usable(self) -> None:
        """A forked child has a stale copy of the state. It would freeze or remove layers that its parent writes."""
        if self._closed:
            raise SandboxError(CLOSED)
        if os.getpid() != self._pid:
            raise SetupError(
                "This sandbox's writable root belongs to the process that this one was forked from. Use threads, make "
                "a sandbox in each process, or share one through `sandbox serve`."
            )

    def _save(self) -> None:
        """Store the state, and in the background remove the layers that no root needs any more."""
        self._check_usable()
        state, needed = self._state, self._needed()
        state.sizes = {layer: size for layer, size in state.sizes.items() if layer in needed}
        stored.save(self._folder / _STATE, state, VERSION, durable=self.durable)
        if released := self._held.keep_only(needed):
            thread = threading.Thread(target=remove_unheld, args=[released], name="sandbox-sweep", daemon=True)
            thread.start()
            self._removals = [*filter(threading.Thread.is_alive, self._removals), thread]

    def _needed(self) -> set[str]:
        state = self._state
        return {state.upper, *state.layers, *filter(None, [self._work])}.union(*state.snapshots.values())

    def _paths(self, layers: Snapshot) -> list[str]:
        return [*map(self._held.path, layers), str(self.image.root)]

    def _mount_with(self, workdir: str) -> None:
        self._check_usable()
        namespace, target = self.image.namespace, os.path.realpath(self._folder / "mount")
        self._work = self._held.new()
        # Otherwise each unmount, and so each fork, would wait until the whole disk is written back.
        options = "" if self.durable else ",volatile"
        folders = self._paths([self._state.upper, self._work, *self.layers])
        with namespace.start([_MOUNT, target, workdir, options, *folders]) as helper:
            assert helper.stdout
            if not helper.stdout.read(1):
                output_of(helper, "mount the private root")
            mounts = os.open(f"/proc/{helper.pid}/ns/mnt", os.O_RDONLY)
            helper.kill()
        self._mounts_made += 1
        self._mount = RootMount(namespace.descriptor, mounts, target, self._mounts_made)

    def _unmount(self) -> None:
        mount, self._mount, self._work = self._mount, None, None
        if mount:
            os.close(mount.mount_namespace)

    def _shortened(self, layers: Snapshot) -> Snapshot:
        with suppress(SetupError):  # They are as good apart, and the next snapshot tries again.
            while len(alike := _alike_on_top(layers)) >= MERGED_AT_ONCE:
                merged = self._merged(layers, len(alike))
                self._state.sizes[merged] = self.size_of(alike)
                layers = [merged, *layers[len(alike) :]]
        return layers

    def _merged(self, layers: Snapshot, count: int) -> str:
        return self._new_layer("merge", [str(count), *self._paths(layers)], level_of(layers[0]) + 1)

    def _new_layer(self, operation: str, arguments: list[str], level: int = 0) -> str:
        layer = self._held.new(level)
        self.image.namespace.run(
            [*_LAYERS, operation, self._held.path(layer), *arguments], f"{operation} the root's layers"
        )
        self._state.sizes[layer] = None
        return layer

    def _measure(self, layers: Snapshot) -> list[int]:
        folders = list(map(self._held.path, layers))
        if os.getuid() == 0:
            return list(map(nofollow.usage, folders))
        return list(map(int, self.image.namespace.run([*_LAYERS, "measure", *folders], "measure the root").split()))


def _alike_on_top(layers: Snapshot) -> Snapshot:
    return list(takewhile(lambda layer: level_of(layer) <= level_of(layers[0]), layers))


def _owner_and_mode(path: str) -> tuple[int, ...]:
    status = os.lstat(path)
    return status.st_uid, status.st_gid, status.st_mode
