"""The runner's code, packed as the first bytes of a lane's stream."""

import marshal
import pkgutil
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from sandbox import runner

ARGUMENTS = ("-I", "-S", "-X", "utf8", "-c", "import sys,marshal;exec(marshal.load(sys.stdin.buffer))")
"""What a backend gives the lane's Python."""

_MARSHAL_VERSION = 4  # which every Python 3 that we support reads
_START = """
tag, modules, settings = marshal.load(sys.stdin.buffer)
source, code = modules.pop("sandbox.runner.boot")
exec(marshal.loads(code) if tag == sys.implementation.cache_tag else source)
boot(tag, modules, settings)
"""


def pack(settings: dict[str, Any]) -> bytes:
    """Nothing more may be sent until the runner has answered."""
    bundle = (sys.implementation.cache_tag, _modules(), settings)
    return marshal.dumps(_START, _MARSHAL_VERSION) + marshal.dumps(bundle, _MARSHAL_VERSION)


@cache
def _modules() -> dict[str, tuple[bytes, bytes]]:
    """Each module's source and bytecode, the latter from this interpreter's own cache."""
    found = {}
    for module in pkgutil.iter_modules(runner.__path__, f"{runner.__name__}."):
        spec: Any = find_spec(module.name)
        found[module.name] = spec.loader.get_data(spec.origin), marshal.dumps(spec.loader.get_code(module.name))
    return found
