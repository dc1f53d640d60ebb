"""A command's lane, with what its verdict adds: the proxy, variables, ports and the SSH agent."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from typing import Any

from sandbox.errors import LaneError, SandboxError, ToolError
from sandbox.fs.paths import covered
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.network import clients, proxy
from sandbox.lanes.network.addresses import Target
from sandbox.lanes.network.relay import Acceptor, End, SocketEnd, dial
from sandbox.lanes.network.reserved_ports import RESERVED, is_reserved
from sandbox.lanes.pool import Lease
from sandbox.model import Action, Finished, Job, Lane, Note, Process
from sandbox.pipeline.decide import Decision
from sandbox.pipeline.egress import EgressAuthorizer
from sandbox.pipeline.services import Caller, Services
from sandbox.policy.context import OWN_HOST
from sandbox.policy.judge_paths import read_part
from sandbox.text import visible
from sandbox.workspace.secrets.masking import Masking
from sandbox.workspace.signing import Signer

MAX_NOTES = 10
_AGENT = f"{clients.FOLDER}/agent"
_NO_GIT_CREDENTIAL = (
    "git's configuration has a credential, which only a line with a git command for that remote gets. "
    "Run that command itself. Or the user can give the file to this one, with a rule's `with: {files: [.git/config]}`."
)
_NO_SSH_KEYS = (
    "SSH has none of the user's keys or known hosts. The user can add them with a rule's `with: {ssh_agent: true}`."
)


class RunnerWithAccess:
    """A `Runner` for one command. What it opens lasts as long as the lane, which is the call's own.

    Only a private root's lane can be shared. There the proxy's port closes with the command's last process.
    """

    def __init__(self, services: Services, caller: Caller, decision: Decision, lease: Lease) -> None:
        self._services, self._caller, self._decision, self._lease = services, caller, decision, lease
        self._workspace, self._access = services.workspace, decision.verdict.access
        self._lock = threading.Lock()
        self._notes: dict[str, None] = {}
        self._over = False
        self._egress: EgressAuthorizer | None = None
        self._ports: list[int] = []
        self._proxy: Acceptor | None = None
        self._env = {name: caller.environ[name] for name in self._access.env if name in caller.environ}
        self._has_secrets = False
        self._masking = Masking()

    def give_secrets(self) -> Masking:
        """Call it before the command. Returns what is masked in this command's output alone."""
        files = [] if self._workspace.root else list(filter(self._is_given, self._access.files))
        if self._env or files:
            self._has_secrets, self._masking = True, self._workspace.secrets.give(self._env, files)
        if unset := [name for name in self._access.env if name not in self._env]:
            self._note(f"A rule gives this command the user's {', '.join(unset)}, but the user has not set that.")
        return self._masking

    def run(self, process: Process) -> Finished:
        process = self._prepared(process)
        may_pause = self._egress if self._decision.policy.prompts else None
        run = partial(may_pause.timeout.run, self._lease.run) if may_pause else self._lease.run
        with self._joined():
            finished = run(process)
        said = finished.stdout.head + finished.stderr.head
        if (
            self._egress
            and not (self._has_keys or self._workspace.root)
            and (b"Host key verification" in said or b"(publickey" in said)
        ):
            self._note(_NO_SSH_KEYS)
        refused = self._egress and re.search(rb"could not read (Username|Password)|Authentication failed", said)
        if refused and not all(covered(path, self._access.files) for path in self._workspace.secrets.git_credentials()):
            self._note(_NO_GIT_CREDENTIAL)
        return finished

    def start(self, process: Process) -> Job:
        process = self._prepared(process)
        if self._egress:
            self._egress.stop_asking()
        with self._joined():
            return self._lease.start(process)

    def request(self, op: str, fields: Mapping[str, Any], payload: bytes = b"") -> tuple[dict[str, Any], bytes]:
        return self._lease.request(op, fields, payload)

    def end(self, job: str | None) -> tuple[Note, ...]:
        """The call's notes. Any that its jobs cause from now on go to the next result."""
        if self._egress:
            self._egress.stop_asking()
        if self._proxy and self._workspace.root:
            if job:
                self._workspace.lanes.jobs.when_over(job, self._close_proxy)
            else:
                self._close_proxy()
        with self._lock:
            self._over = True
            return tuple(map(Note, self._notes))

    @property
    def lane(self) -> LiveLane:
        return self._lease.lane

    @property
    def host_ports(self) -> tuple[int, ...]:
        return tuple(self._egress.host_ports.copy()) if self._egress else ()

    @property
    def _has_keys(self) -> bool:
        return self._access.ssh_agent or bool(self._access.files)

    def _close_proxy(self) -> None:
        assert self._proxy
        self._proxy.close()

    def _is_given(self, path: str) -> bool:
        """A hidden file that a person was asked to show to the model is not masked."""
        decision = self._decision
        part = read_part(decision.policy.book, path, decision.context)
        shown = (replace(other, span=None) for other in decision.verdict.parts)
        return part.action is not Action.ASK or part not in shown

    def _joined(self) -> AbstractContextManager[None]:
        if self._decision.verdict.lane is not Lane.WRITE:
            return nullcontext()
        return self._workspace.ports.joined(self._lease.lane, self._ports)

    def _prepared(self, process: Process) -> Process:
        env = {**process.env, **self._env}
        for port in self._access.ports:
            self._open_port(port)
        try:
            if self._access.ssh_agent:
                env |= self._open_agent()
            if self._access.signing and self._workspace.root:
                raise ToolError("Not run: commits in a private root cannot be signed with the user's key.")
            if self._access.signing:
                signer = Signer(self._workspace.repository, self._decision.verdict, process, self._caller.environ)
                env |= signer.connect(self._lease.lane)
            if self._access.network:
                env |= self._open_proxy()
        except OSError as error:
            raise LaneError(f"The lane could not be connected ({error.strerror}). The command did not run.") from None
        return replace(process, env=env, spill=process.spill and not self._has_secrets)

    def _open_port(self, port: int) -> None:
        def connect() -> End:
            try:
                blocked = is_reserved(Target("localhost", port), [ip_address("127.0.0.1")])
                outcome = "blocked" if blocked else "forwarded"
                self._services.audit.connection(self._decision.call.id, "localhost", port, outcome, None)
                if blocked:
                    raise PermissionError(RESERVED.removesuffix("."))
                return SocketEnd(dial(("127.0.0.1", "::1"), port))
            except (OSError, SandboxError) as error:
                self._note(f"Port {port} leads to the user's machine, and the connection failed there: {error}.")
                raise ConnectionRefusedError(port) from error

        try:
            Acceptor.to(self._lease.lane.listen(port), connect)
            self._ports.append(port)
        except OSError as error:
            self._note(f"The user's port {port} could not be opened in the sandbox: {error.strerror}.")

    def _open_agent(self) -> dict[str, str]:
        path = self._caller.environ.get("SSH_AUTH_SOCK", "")
        if not os.path.exists(path):
            self._note("A rule gives this command the user's SSH agent, but SSH_AUTH_SOCK names none that is running.")
            return {}
        clients.place(self._lease.lane, {})
        Acceptor(self._lease.lane.listen(_AGENT), partial(clients.serve_ssh_agent, path=path))
        return {"SSH_AUTH_SOCK": _AGENT}

    def _open_proxy(self) -> dict[str, str]:
        lane, policy = self._lease.lane, self._decision.policy
        self._egress = EgressAuthorizer(self._services, self._caller, self._decision, lane, self._note, self._hide)
        self._proxy = Acceptor(lane.listen(0), partial(proxy.serve, route=self._egress.route))
        self._ports.append(port := int(self._proxy.address))
        if not self._workspace.root:  # whose /etc/ssh is the image's own
            clients.set_up_ssh(lane, port, self._decision.context.home if self._has_keys else None)
        # A rule may open the user's own localhost. The proxy then tries the lane's first.
        opened = any(map(policy.names_address, clients.LOCALHOST))
        direct = (*(() if opened else clients.LOCALHOST), *([OWN_HOST] if self._workspace.root else ()))
        return clients.variables(port, direct, policy.approvals.timeout, policy.env)

    def _hide(self, text: str) -> str:
        return self._masking.text(self._workspace.secrets.text(text))

    def _note(self, text: str) -> None:
        text = visible(self._hide(text), one_line=True)
        with self._lock:
            if text in self._notes or len(self._notes) > MAX_NOTES:
                return
            if len(self._notes) == MAX_NOTES:
                text = "More connections were refused or failed. The audit log has them all."
            self._notes[text] = None
            if self._over:
                self._workspace.add_note(Note(f"From a background job: {text}"))
