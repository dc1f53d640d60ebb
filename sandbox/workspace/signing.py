"""Signs commits and tags on the host, for a command that a rule or a person granted that. No key enters a lane.

In that command's lane, git's signing programs are replaced by `sign_client.py`, which sends us the object to sign. The
lane chooses nothing but the object: the program comes from the user's own settings, and the key must be one that git
would have used there before the command began.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from sandbox import shell
from sandbox.fs.paths import route, within
from sandbox.lanes.lane import LiveLane
from sandbox.lanes.network import clients
from sandbox.lanes.network.relay import Acceptor, End
from sandbox.model import Action, Process, Verdict
from sandbox.places import host_home
from sandbox.workspace.git import checkout_around, config_variables
from sandbox.workspace.mounts.gitfiles import SIGNING_PROGRAMS
from sandbox.workspace.mounts.rootfs import GIT, HOME
from sandbox.workspace.repository import Repository, settings_in_variables

MAX_SIGNED = 16 << 20
TIMEOUT = 300
"""Seconds for the signing program, which may wait for a passphrase or a touch."""

_GIT_OBJECT = re.compile(rb"tree [0-9a-f]{40,64}\n|object [0-9a-f]{40,64}\ntype \w+\ntag |certificate version 0\.1\n")
_NAMED_KEY = re.compile(r"(?m)^(?:-[a-z]*S|-[a-z]*u\n?|--gpg-sign=|--local-user[=\n]|user\.signing[kK]ey=)(.+)$")
_SOCKET = f"{clients.FOLDER}/signer"
_DEFAULT_KEY = "key::default"
"""Stands in lanes for what the user's `gpg.ssh.defaultKeyCommand` prints."""


class _NotSigned(Exception):
    """Its text is what git shows."""


class Signer:
    """Serves one call."""

    def __init__(self, repository: Repository, verdict: Verdict, process: Process, environ: Mapping[str, str]) -> None:
        self._workspace, self._environ, text = repository.workspace, environ, str(process.command)
        self._alias = repository.alias
        commands = shell.analyse(text, process.cwd, host_home(), self._workspace).commands
        words = "\n".join(word.text for command in commands for word in command.words)
        self._named = _NAMED_KEY.findall(words) if verdict.action is Action.ASK else []
        """Keys that the command names may be used too, if a person has read it."""
        folders = (command.cwd or process.cwd for command in commands)
        self._users = {key: value for _, key, value in repository.settings(None)}
        inside = (folder for folder in map(os.path.realpath, folders) if within(folder, self._workspace))
        checkouts = {repository.checkout, *map(checkout_around, inside)}
        self._settings = [{key: value for _, key, value in repository.settings(checkout)} for checkout in checkouts]

    def connect(self, lane: LiveLane) -> dict[str, str]:
        """Serve the lane until it ends. Returns the variables that make its git ask us."""
        clients.place(lane, {"sign.py": files(clients.__package__).joinpath("sign_client.py").read_bytes()})
        Acceptor(lane.listen(_SOCKET), self._serve)
        programs = [(f"gpg.{form}.program", f"{GIT}/sign-{form}") for form in SIGNING_PROGRAMS]
        default = [("gpg.ssh.defaultkeycommand", f"echo {_DEFAULT_KEY}")] * ("gpg.ssh.defaultkeycommand" in self._users)
        others = [(key, value) for _, key, value in settings_in_variables(dict(lane.plan.env))]
        return config_variables(others + programs + default) | {"SANDBOX_PYTHON": lane.plan.python}

    def _serve(self, near: End, acceptor: Acceptor) -> None:
        request = bytearray()
        while len(request) <= MAX_SIGNED and (data := near.recv()):
            request += data
        try:
            reply = self._answer(bytes(request))
        except (_NotSigned, OSError, ValueError, subprocess.TimeoutExpired) as error:
            reply = "", f"sandbox: not signed: {error}\n"
        near.sendall(json.dumps(reply).encode())

    def _answer(self, request: bytes) -> tuple[str, str]:
        """The signature, which is empty after a failure, and what the program said."""
        head, _, payload = request.partition(b"\n")
        match json.loads(head) if len(head) < 20_000 and head.count(b"[") < 50 else None:
            case [str(form), str(key)] if (
                form in SIGNING_PROGRAMS and len(request) <= MAX_SIGNED and _GIT_OBJECT.match(payload)
            ):
                key = self._permitted(key.strip())
            case _:
                raise _NotSigned(f"only a commit, a tag or a push of up to {MAX_SIGNED >> 20} MiB can be signed")
        names = (f"gpg.{form}.program", *(["gpg.program"] if form == "openpgp" else []))
        program = next((self._users[name] for name in names if name in self._users), SIGNING_PROGRAMS[form])
        if form != "ssh":
            if (home := self._environ.get("GNUPGHOME")) and not self._is_outside(home):
                raise _NotSigned("GNUPGHOME is in the workspace, where a command could have changed gpg's settings")
            return self._run([program, "--status-fd=2", "-bsau", key], payload)
        with tempfile.TemporaryDirectory() as folder:
            signed, literal = Path(folder, "object"), key.startswith(("key::", "ssh-"))
            signed.write_bytes(payload)
            if literal:
                Path(folder, "key").write_text(key.removeprefix("key::"))
            chosen = [f"{folder}/key", "-U"] if literal else [os.path.join(self._workspace, key)]
            _, said = self._run([program, "-Y", "sign", "-n", "git", "-f", *chosen, str(signed)])
            signature = signed.with_suffix(".sig")
            return signature.read_text() if signature.exists() else "", said

    def _permitted(self, asked: str) -> str:
        """The key as the host names it, given what the lane's git made of that name."""
        if asked == _DEFAULT_KEY.removeprefix("key::") and (command := self._users.get("gpg.ssh.defaultkeycommand")):
            first = self._run(shlex.split(command))[0].partition("\n")[0]
            return "key::" + first.removeprefix("key::")
        in_lane = (asked, "key::" + asked, "~" + asked.removeprefix(HOME), "~" + asked.removeprefix(host_home()))
        for settings in self._settings:
            if (key := settings.get("user.signingkey", "").strip()) and key in in_lane:
                return os.path.expanduser(key)
            emails = (
                self._environ.get("GIT_COMMITTER_EMAIL"),
                settings.get("committer.email"),
                settings.get("user.email"),
            )
            if not key and any(email and asked.endswith(f" <{email}>") for email in emails):
                return asked
        if key := next((key for key in in_lane if key in self._named), ""):
            return os.path.expanduser(key)
        raise _NotSigned("that is not the key in git's settings, nor one that the approved command names")

    def _run(self, words: list[str], stdin: bytes = b"") -> tuple[str, str]:
        """Run a program that no lane can have written, away from our terminal."""
        name = os.path.expanduser(words[0])
        folders = [folder for folder in os.get_exec_path(self._environ) if self._is_outside(folder)]
        found = (os.path.join(folder, name) for folder in folders)
        program = next((path for path in found if os.access(path, os.X_OK) and self._is_outside(path)), None)
        if program is None:
            raise _NotSigned(f"there is no program {words[0]} outside the workspace")
        done = subprocess.run(
            [program, *words[1:]],
            input=stdin,
            capture_output=True,
            cwd="/",
            env={**self._environ, "PATH": ":".join(folders)},
            timeout=TIMEOUT,
            start_new_session=True,
        )
        return "" if done.returncode else done.stdout.decode(), done.stderr.decode(errors="replace")

    def _is_outside(self, path: str) -> bool:
        links, end = route(path)
        steps = map(self._alias.on_host, (*links, end))  # A fork's parent has an agent too.
        return path.startswith("/") and not any(within(step, self._workspace) for step in steps)
