"""Where package managers, version managers and other tools keep things in the home folder, and what lanes get of that.

Each keeps credentials beside its packages, so a row names the parts to show, and all else is absent. Knowing one more
tool is one more row.

The user's build caches, such as Go's and ccache's, have no row. They hold what was compiled from any project's files,
hidden ones included. Lanes fill their own, which last like everything else in `~/.cache`.
"""

import os
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

from sandbox.fs.paths import read_regular

ALL = ("",)


@dataclass(frozen=True, slots=True)
class ToolFolder:
    """One folder of a tool. Its parts are paths in it, where "" is all of it."""

    tool: str
    usual: str
    """Its usual place in the home folder."""
    variable: str = ""
    """The variable that moves it."""
    programs: tuple[str, ...] = ()
    """The parts that are shown read-only, if `tool` or one of their folders is on PATH."""
    packages: tuple[str, ...] = ()
    """The parts that are shown copy-on-write. What lanes add to them is kept for the workspace."""
    entries: tuple[str, ...] = ()
    """For a folder that also holds logins, patterns for the entries that are shown read-only in a lane's own."""
    environments: tuple[str, ...] = ()
    """Patterns for the installations in the parts. Each may have settings files of its own, with a token."""
    clones: tuple[str, ...] = ()
    """Patterns for the git configuration of its clones. If a URL in one has a login, the packages are withheld."""
    installs: tuple[str, ...] = ()
    """The parts where the tool puts programs. Lanes have their own, which are kept for the workspace too."""
    settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Files that lanes get a copy of, each with patterns for the keys that the copy has."""
    usable_read_only: bool = False
    """Whether the tool can use the packages without writing there."""
    only_if_there: bool = False
    """Whether lanes must lack the folder if the user does, because the tool would otherwise prefer it to another.

    With a `variable`, it counts only if that is set.
    """
    own_files: tuple[str, ...] = ()
    """For a tool that must find the folder at the user's path, the files that it writes there, one set a lane."""
    named_in: tuple[str, str] | None = None
    """For a tool that records the folder's path in the project, a settings file and the key that gives it that path."""

    def places(self, home: str, environ: Mapping[str, str]) -> list[str]:
        """Where the user may have it, the likeliest first. Some tools ignore the XDG variables."""
        if self.variable and (named := environ.get(self.variable, "").partition(":")[0]).startswith("/"):
            return [os.path.normpath(named)]
        moved = (
            f"{environ[variable]}/{self.usual.removeprefix(usual)}"
            for usual, variable in _XDG.items()
            if self.usual.startswith(usual) and environ.get(variable, "").startswith("/")
        )
        return [os.path.normpath(path) for path in (*moved, f"{home}/{self.usual}")]

    def find(self, home: str, environ: Mapping[str, str]) -> str:
        """Where the user has it, or would have it."""
        places = self.places(home, environ)
        return next(filter(os.path.exists, places), places[0])


_XDG = {
    ".cache/": "XDG_CACHE_HOME",
    ".config/": "XDG_CONFIG_HOME",
    ".local/share/": "XDG_DATA_HOME",
    ".local/state/": "XDG_STATE_HOME",
}
_SHIMS = ("bin", "libexec", "shims", "versions", "version", "plugins")
_PYTHONS = ("versions/*", "versions/*/envs/*")
_BUNDLERS_CLONES = "cache/bundler/git/*/config"
_GEM_CLONES = (f"ruby/*/{_BUNDLERS_CLONES}",)
_BROWSERS = ("chromium*", "firefox*", "webkit*", "ffmpeg*", "winldd*", "android*")
_MISE_KEYS = (
    "tools.*",
    "alias.*",
    "tool_alias.*",
    "settings.experimental",
    "settings.trusted_config_paths",
    "settings.idiomatic_version_file*",
    "settings.legacy_version_file*",
    "settings.*_tools",
)
_CARGO_KEYS = (
    "alias.*",
    "profile.*",
    "source.*",
    "registries.*.index",
    "build.jobs",
    "build.rustflags",
    "build.incremental",
    "target.*.rustflags",
    "target.*.linker",
    "net.git-fetch-with-cli",
)
_GO_KEYS = ("GOFLAGS", "GOTOOLCHAIN", "GOEXPERIMENT", "GO111MODULE", "GOPRIVATE", "GONO*", "GOSUMDB", "CGO_ENABLED")
_CARGO_FILES = ("config.toml", "credentials.toml", ".package-cache", ".package-cache-mutate", ".global-cache")
_GO_SETTINGS = ToolFolder("go", ".config/go", settings={"env": _GO_KEYS})

TOOL_FOLDERS = (
    # Version managers
    ToolFolder("pyenv", ".pyenv", "PYENV_ROOT", programs=(*_SHIMS, "pyenv.d"), environments=_PYTHONS),
    ToolFolder("rbenv", ".rbenv", "RBENV_ROOT", programs=(*_SHIMS, "rbenv.d")),
    ToolFolder("nodenv", ".nodenv", "NODENV_ROOT", programs=(*_SHIMS, "nodenv.d"), environments=("versions/*",)),
    ToolFolder(
        "node", ".nvm", "NVM_DIR", programs=("versions", "alias", "nvm.sh", "nvm-exec"), environments=("versions/*/*",)
    ),
    ToolFolder(
        "volta",
        ".volta",
        "VOLTA_HOME",
        programs=("bin", "tools", "layout.v3", "layout.v4"),
        environments=("tools/image/node/*",),
    ),
    ToolFolder("rustup", ".rustup", "RUSTUP_HOME", programs=("toolchains", "settings.toml")),
    ToolFolder(
        "asdf",
        ".asdf",
        "ASDF_DATA_DIR",
        programs=("bin", "lib", "libexec", "shims", "installs", "plugins"),
        environments=("installs/*/*",),
    ),
    ToolFolder("asdf", "", programs=(".tool-versions", ".asdfrc")),
    ToolFolder(
        "mise",
        ".local/share/mise",
        "MISE_DATA_DIR",
        programs=("shims", "installs", "plugins"),
        environments=("installs/*/*",),
    ),
    ToolFolder("mise", "", programs=(".tool-versions",)),
    ToolFolder("mise", ".config/mise", "MISE_CONFIG_DIR", settings={"config.toml": _MISE_KEYS}),
    ToolFolder("mise", ".local/state/mise", "MISE_STATE_DIR", packages=("trusted-configs",), usable_read_only=True),
    # Python
    ToolFolder("pip", ".cache/pip", "PIP_CACHE_DIR", packages=ALL),
    ToolFolder("uv", ".cache/uv", "UV_CACHE_DIR", packages=ALL),
    ToolFolder("uv", ".local/share/uv/python", "UV_PYTHON_INSTALL_DIR", packages=ALL, usable_read_only=True),
    ToolFolder("uv", ".local", installs=("bin", "share/uv/tools")),
    ToolFolder("pipx", ".local", installs=("bin", "share/pipx")),
    ToolFolder("uv", ".config/uv", programs=(".python-version",)),
    ToolFolder(
        "poetry",
        ".cache/pypoetry",
        "POETRY_CACHE_DIR",
        packages=ALL,
        environments=("virtualenvs/*",),
        usable_read_only=True,
    ),
    ToolFolder("pipenv", ".local/share/virtualenvs", packages=ALL, environments=("*",), usable_read_only=True),
    ToolFolder("pdm", ".cache/pdm", "PDM_CACHE_DIR", packages=ALL),
    ToolFolder(
        "hatch",
        ".local/share/hatch",
        "HATCH_DATA_DIR",
        packages=("env", "pythons"),
        environments=("env/virtual/*/*/*",),
    ),
    ToolFolder("conda", ".conda", packages=("envs",), environments=("envs/*",), usable_read_only=True),
    ToolFolder("pixi", ".cache/rattler/cache", "RATTLER_CACHE_DIR", packages=("pkgs",)),
    ToolFolder(
        "pre-commit",
        ".cache/pre-commit",
        "PRE_COMMIT_HOME",
        packages=ALL,
        clones=("repo*/.git/config",),
        usable_read_only=True,
    ),
    # Node
    ToolFolder("npm", ".npm", "npm_config_cache", packages=("_cacache", "_npx", "_prebuilds")),
    ToolFolder("pnpm", ".local/share/pnpm/store", packages=ALL, named_in=(".config/pnpm/rc", "store-dir")),
    ToolFolder("pnpm", ".cache/pnpm", packages=ALL),
    ToolFolder("yarn", ".cache/yarn", packages=ALL),
    ToolFolder("yarn", ".yarn/berry", "YARN_GLOBAL_FOLDER", packages=ALL, usable_read_only=True),
    ToolFolder("bun", ".bun/install/cache", "BUN_INSTALL_CACHE_DIR", packages=ALL),
    ToolFolder("deno", ".cache/deno", "DENO_DIR", packages=("remote", "deps", "npm")),
    ToolFolder("corepack", ".cache/node/corepack", "COREPACK_HOME", packages=ALL, usable_read_only=True),
    ToolFolder("node-gyp", ".cache/node-gyp", packages=ALL, usable_read_only=True),
    # Rust. Cargo rebuilds a crate whose path has changed.
    ToolFolder(
        "cargo",
        ".cargo",
        "CARGO_HOME",
        programs=("env",),
        packages=("registry", "git"),
        installs=("bin",),
        settings={"config.toml": _CARGO_KEYS},
        usable_read_only=True,
        own_files=_CARGO_FILES,
    ),
    # Go
    ToolFolder("go", "go/pkg/mod", "GOMODCACHE", packages=ALL, clones=("cache/vcs/*/config",), usable_read_only=True),
    ToolFolder("go", "go", "GOPATH", packages=("pkg/sumdb",), installs=("bin",)),
    _GO_SETTINGS,
    # Java
    ToolFolder("mvn", ".m2", packages=("repository", "wrapper"), usable_read_only=True),
    ToolFolder("gradle", ".gradle", "GRADLE_USER_HOME", packages=("caches/modules-2", "wrapper", "jdks")),
    ToolFolder("sbt", ".ivy2", packages=("cache", "local")),
    ToolFolder("sbt", ".sbt", packages=("boot",)),
    ToolFolder("sbt", ".cache/coursier", "COURSIER_CACHE", packages=ALL),
    # Ruby
    ToolFolder("gem", ".local/share/gem", packages=("ruby",), clones=_GEM_CLONES, usable_read_only=True),
    ToolFolder("gem", ".gem", packages=("ruby",), clones=_GEM_CLONES, usable_read_only=True, only_if_there=True),
    ToolFolder(
        "gem", "gems", "GEM_HOME", packages=ALL, clones=(_BUNDLERS_CLONES,), usable_read_only=True, only_if_there=True
    ),
    ToolFolder("bundle", ".bundle/cache", "BUNDLE_USER_CACHE", packages=ALL, clones=("git/*/config",)),
    # Browsers for tests
    # Playwright's MCP server and command line keep their browser profiles, with the user's cookies, beside them.
    ToolFolder("playwright", ".cache/ms-playwright", "PLAYWRIGHT_BROWSERS_PATH", entries=_BROWSERS),
    ToolFolder("puppeteer", ".cache/puppeteer", "PUPPETEER_CACHE_DIR", packages=ALL, usable_read_only=True),
    ToolFolder("cypress", ".cache/Cypress", "CYPRESS_CACHE_FOLDER", packages=ALL, usable_read_only=True),
    ToolFolder("selenium", ".cache/selenium", "SE_CACHE_PATH", packages=ALL, usable_read_only=True),
    ToolFolder("electron", ".cache/electron", packages=ALL, usable_read_only=True),
    # Others
    ToolFolder("dotnet", ".nuget/packages", "NUGET_PACKAGES", packages=ALL, usable_read_only=True),
    ToolFolder("composer", ".cache/composer", "COMPOSER_CACHE_DIR", packages=("files", "repo")),
)


def variables_for_finding(home: str, environ: Mapping[str, str]) -> Mapping[str, str]:
    """The environment, with what tools derive from it or read from their own files."""
    saved = os.fsdecode(read_regular(_GO_SETTINGS.find(home, environ) + "/env") or b"")
    of_go = dict(line.partition("=")[::2] for line in saved.splitlines() if line.startswith("GO"))
    found = ChainMap({}, cast("dict[str, str]", environ), of_go)  # Only the first is written.
    if found.get("GOPATH") and not found.get("GOMODCACHE"):
        found["GOMODCACHE"] = found["GOPATH"].partition(":")[0] + "/pkg/mod"
    if "NPM_CONFIG_CACHE" in found:
        found.setdefault("npm_config_cache", found["NPM_CONFIG_CACHE"])
    return found
