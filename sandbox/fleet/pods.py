"""The gateway's view of the worker pods, and getting one for a new sandbox: from a warm pool, or else a new one.

Kubernetes takes about a minute to notice that a node is gone, and meanwhile calls its pods ready and gives it new ones.
So the gateway remembers which nodes it found silent, and keeps new sandboxes away from them.
"""

from __future__ import annotations

import asyncio
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from threading import Event, Thread

from sandbox.fleet.kubernetes_api import Kubernetes, Pod, PodKind
from sandbox.server.responses import Problem
from sandbox.worker_threads import in_worker_thread

_AVOID_FOR = 60.0
_CONNECTS_WITHIN = 1.5
"""A pod's kernel answers a connection, however busy the worker is. This allows for one lost packet."""
_SIGN_WITHIN = 15.0
"""Seconds for which a new pod's node may give no sign, before another pod is tried."""
_PULL_RETRIED_FOR = 30.0
_PACK = "A task's image must first be packed with `sandbox image pack`, and pushed. "
_BLOCKED = "Either the node is down, or a network policy keeps the gateway from its workers."


class _PortState(Enum):
    LISTENS = auto()
    REFUSES = auto()
    SILENT = auto()


class PodLost(Exception):
    """A pod was lost before it had its sandbox. Nothing ran there, so another can take its place."""


class Pods:
    """Only the event loop's thread uses it."""

    def __init__(self, kubernetes: Kubernetes) -> None:
        """Raises `KubernetesError` if the pods cannot be listed."""
        self._kubernetes = kubernetes
        self._first, self._version = kubernetes.pods()
        self.by_name: dict[str, Pod] = {}
        self._warm: defaultdict[str, dict[str, Pod]] = defaultdict(dict)
        """By image, and then by name."""
        self._taken: set[str] = set()
        """Those that were taken from `_warm`, and that Kubernetes has yet to report as claimed."""
        self._silent: dict[str, float] = {}
        """By node, when it was last found so."""
        self._answered: dict[str, float] = {}

    @contextmanager
    def following(self, changed: Callable[[Pod | None, Pod | None], None]) -> Iterator[None]:
        """Keep up with Kubernetes for the length of the block. `changed` gets a pod as it was, and as it is."""
        self._changed = changed
        self._listed(self._first)
        stop = Event()
        in_loop: Callable[..., object] = asyncio.get_running_loop().call_soon_threadsafe
        arguments = (self._version, partial(in_loop, self._listed), partial(in_loop, self._update), stop)
        Thread(target=self._kubernetes.follow_pods, args=arguments, name="sandbox-pods", daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def count_warm(self) -> int:
        return sum(map(len, list(self._warm.values())))

    def note_silence(self, pod: Pod) -> None:
        if pod.node and not pod.ended:
            self._silent[pod.node] = time.monotonic()

    def note_answer(self, pod: Pod) -> None:
        if pod.node:
            self._answered[pod.node] = time.monotonic()
            self._silent.pop(pod.node, None)

    def is_silent(self, pod: Pod) -> bool:
        """Whether its node was found so, and has given no sign since."""
        return pod.node in self._silent

    def avoided_nodes(self) -> set[str]:
        """Those found silent lately. After that Kubernetes knows too, or else they are worth another try."""
        return {node for node, when in self._silent.items() if time.monotonic() - when < _AVOID_FOR}

    async def claim(self, sandbox: str, kind: PodKind) -> Pod | None:
        """A warm pod, which now belongs to the sandbox. None if the pool has none."""
        while pod := self._best_warm(kind):
            del self._warm[kind.image][pod.name]
            self._taken.add(pod.name)
            claimed = False
            try:
                assert pod.address
                if (port := await _probe(pod.address)) is _PortState.SILENT and pod.name in self.by_name:
                    self.note_silence(self.by_name[pod.name])
                elif port is _PortState.LISTENS:
                    self.note_answer(pod)
                    claimed = await in_worker_thread(partial(self._kubernetes.claim, pod, sandbox))
                if claimed:
                    return pod
            finally:
                if not claimed:
                    asyncio.get_running_loop().call_later(_CONNECTS_WITHIN * 2, self._put_back, pod.name)
        return None

    async def start(self, sandbox: str, kind: PodKind, volume: bool, timeout: float) -> Pod:
        """A new pod, once its worker listens. It is asked directly, since Kubernetes can take a second to say so."""
        create = self._kubernetes.create_stateful_set if volume else self._kubernetes.create_pod
        avoided = self.avoided_nodes()
        name = await in_worker_thread(partial(create, sandbox, kind, avoided))
        began = last_sign = had_image = time.monotonic()
        pod = None
        while (now := time.monotonic()) - began < timeout:
            earlier, pod = pod, self.by_name.get(name)
            if earlier and (pod is None or pod.ended):
                raise PodLost((pod or earlier).trouble or "It was deleted.")
            if pod is None or pod.node is None:
                last_sign = had_image = now
            else:
                had_image = now if pod.has_image else had_image
                if pod.failed or now - had_image > _PULL_RETRIED_FOR:
                    remedy = _PACK if kind.image and not pod.has_image else ""
                    raise Problem(503, f"The sandbox's pod cannot start. {remedy}Kubernetes says: {pod.trouble}")
                if (port := await _probe(pod.address) if pod.address else None) is _PortState.LISTENS:
                    return pod
                if port is _PortState.REFUSES or (pod.accepted and not pod.address):
                    last_sign = now
                if now - max(last_sign, self._answered.get(pod.node, 0)) > _SIGN_WITHIN:
                    self.note_silence(pod)
                    raise PodLost(f"Nothing came from it, or from its node {pod.node}. {_BLOCKED}")
                if pod.node in self.avoided_nodes() - avoided:
                    raise PodLost(f"Its node {pod.node} stopped answering.")
            await asyncio.sleep(min(1, 0.02 + (now - began) / 50))  # Many that start slowly must not keep us busy.
        why = f"Kubernetes says: {pod.trouble}" if pod and pod.trouble else "The namespace's events may say why."
        raise Problem(503, f"The sandbox's pod did not start within {timeout:g} seconds. {why}")

    def _best_warm(self, kind: PodKind) -> Pod | None:
        """One that waits in another folder of the image has to start its lanes again, which still beats a new pod."""
        avoided = self.avoided_nodes()
        usable = (pod for pod in self._warm.get(kind.image, {}).values() if pod.node not in avoided)
        return min(usable, key=lambda pod: pod.kind != kind, default=None)

    def _put_back(self, name: str) -> None:
        self._taken.discard(name)
        if pod := self.by_name.get(name):
            self._update(pod, True)

    def _listed(self, pods: list[Pod]) -> None:
        for name in self.by_name.keys() - {pod.name for pod in pods}:
            self._update(self.by_name[name], False)
        for pod in pods:
            self._update(pod, True)

    def _update(self, pod: Pod, exists: bool) -> None:
        before = self.by_name.pop(pod.name, None)
        self._warm.get((before or pod).kind.image, {}).pop(pod.name, None)
        if pod.sandbox or not exists:
            self._taken.discard(pod.name)
        if exists:
            self.by_name[pod.name] = pod
            if pod.is_warm and pod.name not in self._taken:
                self._warm[pod.kind.image][pod.name] = pod
            if before and before.uid == pod.uid and _has_news_from_its_node(before, pod):
                self.note_answer(pod)
        self._changed(before, pod if exists else None)


def _has_news_from_its_node(before: Pod, now: Pod) -> bool:
    """Kubernetes also changes the pods of a node that is down, but never in these ways."""
    return now.accepted > before.accepted or now.ready > before.ready or now.address != before.address


def probing_socket(family: int, silence: float) -> socket.socket:
    """It fails once its peer's kernel has not answered for `silence` seconds. Our own being busy does not count."""
    made = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            made.setsockopt(socket.IPPROTO_TCP, option, max(1, int(silence / 4)))
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(silence * 1000))
    return made


async def _probe(address: tuple[str, int]) -> _PortState:
    with probing_socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET, _CONNECTS_WITHIN) as probe:
        probe.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(probe, address)
        except OSError as error:
            return _PortState.REFUSES if isinstance(error, ConnectionRefusedError) else _PortState.SILENT
    return _PortState.LISTENS
