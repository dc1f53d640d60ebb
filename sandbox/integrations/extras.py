"""What to say when an optional library is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Stands round the imports that an extra provides. The error stays an ImportError, which callers catch."""
    try:
        yield
    except ImportError as error:
        error.add_note(f"This needs sandbox's {name} extra. In a checkout, run: pip install '.[{name}]'")
        raise
