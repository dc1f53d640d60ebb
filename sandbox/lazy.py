"""Packages that load each module when it is first needed, so that a new process pays only for what it uses."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module


def exports(package: str, homes: dict[str, tuple[str, ...]]) -> Callable[[str], object]:
    """A package's `__getattr__`. `homes` has its public names, under the module that defines them.

    `from package import Name` loads that one module. To put off even that, import the package and write `package.Name`.
    """

    def load(name: str) -> object:
        for home, names in homes.items():
            if name in names:
                with loading():
                    value = getattr(import_module(f"{package}.{home}"), name)
                setattr(sys.modules[package], name, value)
                return value
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load


@contextmanager
def loading() -> Iterator[None]:
    """Pause the garbage collector. Imports leave next to no garbage, and looking for it takes a tenth of their time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            if not gc.get_freeze_count():  # What the application has frozen must stay so.
                gc.freeze()
                gc.unfreeze()  # All is now in the oldest generation, and need not be searched on its way there.
            gc.enable()
