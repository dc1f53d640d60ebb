"""Runs first in a lane, and makes the modules that the host sent importable."""

from __future__ import annotations

import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_PACKAGE = "sandbox.runner"


class _Importer:
    """Uses the host's bytecode where this interpreter can, and the source otherwise."""

    def __init__(self, cache_tag: str, modules: dict[str, tuple[bytes, bytes]]) -> None:
        self._same_python = cache_tag == sys.implementation.cache_tag
        self._modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package = f"{_PACKAGE}.".startswith(f"{name}.")
        if not package and name not in self._modules:
            return None
        spec: Any = type(sys.__spec__)
        return spec(name, self, is_package=package)  # type: ignore[no-any-return]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in self._modules:
            source, bytecode = self._modules[module.__name__]
            code = marshal.loads(bytecode) if self._same_python else compile(source, module.__name__, "exec")
            exec(code, vars(module))


def boot(cache_tag: str, modules: dict[str, tuple[bytes, bytes]], settings: dict[str, Any]) -> None:
    sys.meta_path.insert(0, _Importer(cache_tag, modules))
    from sandbox.runner.main import serve

    serve(settings)
