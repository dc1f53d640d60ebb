"""How a client finds its service, and the messages that the two exchange.

Lanes are shaped by the process that makes them: its PATH, its Docker settings, its umask. So callers who differ in
any of that get separate services, and a service is started with those variables and no others. A digest of all that,
and of the interpreter and the installation, is the name of the service's socket.

A message is a marshalled tuple behind its length. Both ends are the same user, interpreter and installation, so
marshal is safe and stable here.
"""

import _socket
import marshal
import os
import sys

TYPE_CHECKING = False

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Protocol

    class SocketLike(Protocol):
        def recv(self, count: int, /) -> bytes: ...

        def sendall(self, data: bytes, /) -> None: ...


PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
IDLE_VARIABLE = "SANDBOX_IDLE"
_VARIABLES = {
    *("PATH", "HOME", "TMPDIR", "LANG", "TZ", "LD_LIBRARY_PATH", "SANDBOX_OTEL", IDLE_VARIABLE),
    *("XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS", "XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO"),
    *("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "JAVA_HOME", "GOROOT", "DOTNET_ROOT", "LOCALE_ARCHIVE"),
    *("PYENV_ROOT", "PYENV_VERSION", "RBENV_ROOT", "RBENV_VERSION", "NODENV_ROOT", "NODENV_VERSION", "NVM_DIR"),
    *("CARGO_HOME", "GOPATH", "GOMODCACHE", "GEM_HOME", "BUNDLE_USER_CACHE", "GRADLE_USER_HOME", "COURSIER_CACHE"),
    *("PIP_CACHE_DIR", "UV_CACHE_DIR", "POETRY_CACHE_DIR", "PDM_CACHE_DIR", "HATCH_DATA_DIR", "RATTLER_CACHE_DIR"),
    *("npm_config_cache", "NPM_CONFIG_CACHE", "YARN_GLOBAL_FOLDER", "BUN_INSTALL_CACHE_DIR"),
    *("PLAYWRIGHT_BROWSERS_PATH", "PUPPETEER_CACHE_DIR", "CYPRESS_CACHE_FOLDER", "SE_CACHE_PATH", "PRE_COMMIT_HOME"),
    *("MISE_CONFIG_DIR", "MISE_STATE_DIR", "DENO_DIR", "COREPACK_HOME", "NUGET_PACKAGES", "COMPOSER_CACHE_DIR"),
    *("ASDF_DATA_DIR", "MISE_DATA_DIR", "VOLTA_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "UV_PYTHON_INSTALL_DIR"),
}
"""Every variable that the package reads from its own process. A test checks that none is missing."""
_MAX_ADDRESS = 103
"""Bytes of a socket's path on macOS. Linux has four more."""
_PREFIXES = ("LC_", "DOCKER_", "OTEL_", "GIT_CONFIG_")

STOP = b"\0\0\0\0"
"""As the first bytes of a connection, ends the service. Every release must understand it."""

# From the service. A client may repeat its call only if the connection ends before ACCEPTED.
ACCEPTED = "accepted"
WRONG_WORKSPACE = "wrong workspace"  # (workspace): nothing was done; that workspace's service must take the call.
RETURNED = "returned"  # Nothing was done, because the arguments are wrong or the client must do it itself.
WRITE = "write"  # (descriptor, bytes)
EXIT = "exit"  # (code)
# From the service, and answered by the client with a tuple of one value.
STDIN = "stdin"  # -> bytes
OPEN = "open"  # -> whether the terminal has colour, or None if there is no terminal
SIZE = "size"  # -> (columns, rows)
ASK = "ask"  # (text, fresh) -> the line, or None. Any message that follows withdraws the question.
# From the service.
WITHDRAW = "withdraw"
CLOSE = "close"


def service_environ(environ: dict[str, str]) -> dict[str, str]:
    """Those of a caller's variables that its service is started with."""
    return {name: environ[name] for name in sorted(environ) if name in _VARIABLES or name.startswith(_PREFIXES)}


def socket_folder() -> str:
    """Inside `places.state_dir()`, which no lane sees, worked out without importing platformdirs."""
    state = os.environ.get("XDG_STATE_HOME", "").strip()
    return os.path.join(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "sandbox", "services")


def socket_prefix(workspace: str) -> str:
    """How the names of all of a workspace's services start."""
    return f"{_digest(workspace)}-"


def socket_name(workspace: str, environ: dict[str, str]) -> str:
    umask = os.umask(0o077)
    os.umask(umask)
    return socket_prefix(workspace) + _digest(
        (os.path.abspath(sys.prefix), sys.hexversion, PACKAGE, umask, os.getgroups(), service_environ(environ))
    )


def connect(path: str) -> "_socket.socket | None":
    """None if nothing listens there."""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        by_short_address(connection.connect, path)
    except OSError:
        connection.close()
        return None
    return connection


def by_short_address(use: "Callable[[str], None]", path: str) -> None:
    """Bind or connect to a path that may be too long for an address. `fs.system` is too slow to import here."""
    folder, name = os.path.split(path)
    if len(os.fsencode(path)) <= _MAX_ADDRESS:
        use(path)
    elif sys.platform == "linux":
        descriptor = os.open(folder, os.O_PATH)
        try:
            use(f"/proc/self/fd/{descriptor}/{name}")
        finally:
            os.close(descriptor)
    else:
        link = f"/tmp/sandbox-{os.urandom(12).hex()}"  # Nobody else can guess it, or replace it in a sticky folder.
        os.symlink(folder, link)
        try:
            use(f"{link}/{name}")
        finally:
            os.unlink(link)


def _digest(value: object) -> str:
    """The remainder by a large prime, which only has to keep one user's services apart.

    Importing hashlib would add 3 ms to every warm call, and bring it from 1.6 to 1.9 times Python's own start.
    """
    return f"{int.from_bytes(ascii(value).encode()) % 0xB5AD4ECEDA1CE2A9B5AD4F45:024x}"


def encode(*message: "Any") -> bytes:
    data = marshal.dumps(message)
    return len(data).to_bytes(4, "big") + data


def send(connection: "SocketLike", *message: "Any") -> None:
    connection.sendall(encode(*message))


def receive(connection: "SocketLike") -> "tuple[Any, ...] | None":
    """The next message; `()` for STOP; None once the other end has gone. It never reads ahead."""
    try:
        length = int.from_bytes(_read(connection, 4), "big")
        message: tuple[Any, ...] = marshal.loads(_read(connection, length)) if length else ()
    except (EOFError, ConnectionError):
        return None
    return message


def _read(connection: "SocketLike", count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        piece = connection.recv(min(count - len(data), 1 << 20))
        if not piece:
            raise EOFError
        data += piece
    return data
