"""The gateway's view of the worker pods, and getting one for a new sandbox: from a warm pool, or else a new one.

Kubernetes takes about a minute to notice that a node is gone, and meanwhile calls its pods ready and gives it new ones.
So the gateway remembers which nodes it found silent, and keeps new sandboxes away from them.
"""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Event, Thread

from sandbox.fleet.kubernetes_api import Kubernetes, Pod, PodKind
from sandbox.server.responses import Problem
from sandbox.worker_threads import in_worker_thread

_AVOID_FOR = 60.0
_CONNECTS_WITHIN = 1.5
"""The pod's kernel accepts a connection, however busy the worker is. This allows for one lost packet."""
_ACCEPTED_WITHIN = 15.0
_PULL_RETRIED_FOR = 30.0
_PACK = "A task's image must first be packed with `sandbox image pack`, and pushed. "
_POLL = 0.025
"""A starting pod is asked directly, since Kubernetes reports it ready up to a second later."""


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
        self._silent.pop(pod.node or "", None)

    def silent_nodes(self) -> set[str]:
        return {node for node, when in self._silent.items() if time.monotonic() - when < _AVOID_FOR}

    async def claim(self, sandbox: str, kind: PodKind) -> Pod | None:
        """A warm pod, which now belongs to the sandbox. None if the pool has none."""
        while pod := self._best_warm(kind):
            del self._warm[kind.image][pod.name]
            self._taken.add(pod.name)
            claimed = False
            try:
                listens = await self._listens(pod)
                claimed = listens and await in_worker_thread(partial(self._kubernetes.claim, pod, sandbox))
                if claimed:
                    return pod
            finally:
                if not claimed:
                    asyncio.get_running_loop().call_later(_CONNECTS_WITHIN * 2, self._put_back, pod.name)
        return None

    async def start(self, sandbox: str, kind: PodKind, volume: bool, timeout: float) -> Pod:
        """A new pod, once its worker listens."""
        create = self._kubernetes.create_stateful_set if volume else self._kubernetes.create_pod
        avoided = self.silent_nodes()
        name = await in_worker_thread(partial(create, sandbox, kind, avoided))
        began = time.monotonic()
        pod, last_well, pulling = None, began, began
        while (now := time.monotonic()) - began < timeout:
            if (found := self.by_name.get(name)) is None and pod is not None:
                raise PodLost("It was deleted as it started.")
            if pod := found:
                last_well = now if pod.accepted or not pod.node else last_well
                pulling = now if pod.has_image else pulling
                if pod.failed or now - pulling > _PULL_RETRIED_FOR:
                    remedy = _PACK if kind.image and not pod.has_image else ""
                    raise Problem(503, f"The sandbox's pod cannot start. {remedy}Kubernetes says: {pod.trouble}")
                if now - last_well > _ACCEPTED_WITHIN:
                    self.note_silence(pod)
                if pod.ended or now - last_well > _ACCEPTED_WITHIN or pod.node in self.silent_nodes() - avoided:
                    raise PodLost(pod.trouble or f"It was lost on the node {pod.node} as it started.")
                if pod.address and await self._listens(pod):
                    return pod
            await asyncio.sleep(_POLL if pod and pod.address else 2 * _POLL)
        why = f"Kubernetes says: {pod.trouble}" if pod and pod.trouble else "The namespace's events may say why."
        raise Problem(503, f"The sandbox's pod did not start within {timeout:g} seconds. {why}")

    def _best_warm(self, kind: PodKind) -> Pod | None:
        """One that waits in another folder of the image has to start its lanes again, which still beats a new pod."""
        silent = self.silent_nodes()
        usable = (pod for pod in self._warm.get(kind.image, {}).values() if pod.node not in silent)
        return min(usable, key=lambda pod: pod.kind != kind, default=None)

    async def _listens(self, pod: Pod) -> bool:
        assert pod.address
        try:
            async with asyncio.timeout(_CONNECTS_WITHIN):
                _, connection = await asyncio.open_connection(*pod.address)
        except ConnectionRefusedError:
            return False
        except OSError:
            self.note_silence(self.by_name.get(pod.name, pod))
            return False
        connection.close()
        return True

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
            if pod.ready and not (before and before.ready):
                self.note_answer(pod)
        self._changed(before, pod if exists else None)
