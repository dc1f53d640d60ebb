"""pyenv's shims start a dozen shells to choose a version. Ours choose the same one in one, or leave it to pyenv."""

import os
import shlex
from pathlib import Path

from sandbox.fs.paths import names_in, read_regular
from sandbox.lanes.plan import Mount

_SHIM = """\
#!/bin/sh
choose() {{
    _version=$PYENV_VERSION _folder=$PWD
    [ -z "$PYENV_DIR" ] || return
    if [ -z "$_version" ]; then
        while [ -n "$_folder" ] && [ ! -f "$_folder/.python-version" ]; do _folder=${{_folder%/*}}; done
        _file=$_folder/.python-version
        [ -f "$_file" ] || _file=$PYENV_ROOT/version
        [ -r "$_file" ] && {{ read -r _version _rest; ! read -r _rest; }} <"$_file" || return
    fi
    case $_version in "" | .* | *[!A-Za-z0-9._-]*) return 1 ;; esac
    _bin=$PYENV_ROOT/versions/$_version/bin
    [ -d "$_bin" ] && return
    _patch=-1
    for _folder in "$PYENV_ROOT/versions/$_version".*; do
        _rest=${{_folder#"$PYENV_ROOT/versions/$_version".}}
        case $_rest in "" | *[!0-9]*) return 1 ;; esac
        [ "$_rest" -le "$_patch" ] || _patch=$_rest _bin=$_folder/bin
    done
    _version=$_version.$_patch
}}
export PYENV_ROOT={root}
if choose && [ -x "$_bin/${{0##*/}}" ] && [ ! -d "$_bin/../conda-meta" ]; then
    export PYENV_VERSION="$_version" PATH="$_bin:$PATH"
    exec "$_bin/${{0##*/}}" "$@"
fi
{fallback}
"""


def quick_pyenv_shims(root: str, folder: Path) -> list[Mount]:
    """Nothing, unless the shims are the ones that we know."""
    shims = root + "/shims"
    last = (read_regular(shims + "/python3") or b"").strip().rpartition(b"\n")[2]
    if not last.startswith(b"exec ") or not last.endswith(b'pyenv" exec "$program" "$@"'):
        return []
    fallback = os.fsdecode(last).replace('"$program"', '"${0##*/}"')
    folder.mkdir()
    script = folder / "python3"
    script.write_bytes(os.fsencode(_SHIM.format(root=shlex.quote(root), fallback=fallback)))
    script.chmod(0o755)
    for name in names_in(shims):
        if name != "python3" and not name.startswith("."):
            os.link(script, f"{folder}/{name}")
    return [Mount(str(folder), shims)]
