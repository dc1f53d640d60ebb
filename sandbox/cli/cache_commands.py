"""`cache`: the downloads and build caches that a workspace keeps."""

from argparse import ArgumentParser, Namespace

from sandbox.cli import options
from sandbox.lanes.cache_store import CacheStore
from sandbox.text import size, visible


def configure_cache(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove them; your own caches stay as they are")
    options.add(parser, "workspace")
    parser.set_defaults(run=_cache)


def _cache(args: Namespace) -> int:
    store = CacheStore.of(options.workspace(args))
    kept = size(store.size())
    if args.clear:
        store.clear()
    print(f"Removed {kept}." if args.clear else f"{kept} in {visible(str(store.path), one_line=True)}")
    return 0
