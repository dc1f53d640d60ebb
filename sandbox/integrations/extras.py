"""What to say when an optional library is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Wrap the imports that an extra provides, to add how to install it. The error stays an `ImportError`."""
    try:
        yield
    except ImportError as error:
        error.add_note(f"This needs sandbox's {name} extra. In a checkout, run: pip install '.[{name}]'")
        raise
