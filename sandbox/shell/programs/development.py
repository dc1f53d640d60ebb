"""Interpreters, package managers, compilers, linters and test runners.

Most of them load the project's own code or write caches, so they have `run` even when they only check.
"""

_FETCH = "net run --offline:offline"
_LOOK = "<text>... unsure"
_NODE = "npm|pnpm|yarn|bun"
_NODE_FLAGS = (
    "-C,--dir=dir --prefix=dir --cwd=dir -F,--filter=text --workspace=text -s,--silent -r,--recursive -g,--global "
    "--script-shell=text:run --node-options=text:run --userconfig,--globalconfig=in:run --git=text:run"
)
_GO_TOOLS = "-exec=text:run -toolexec=text:run -vettool=text:run"
_RUNNER = "run <cmd> -y,--yes:net -p,--package=text:net -c,--call=sh -w,--workspace=text"
_CARGO_FLAGS = "-C=dir --config=text:run -Z=text --offline,--frozen:offline"
_UV_FLAGS = (
    "--directory=dir --project=path -q,--quiet -v,--verbose -n,--no-cache --offline:offline -p,--python=text "
    "--color=text --no-progress"
)

ROWS = {
    "python|pypy": (
        "interpreter <cmd> -m=text:last -c=text:last -W=text -X=text -V,--version -u -B -I -E -s -S -O -q -b -P"
    ),
    "node|nodejs|tsx|ts-node": "run interpreter -e,--eval=text -p,--print=text -v:dry",
    "perl|ruby": "run interpreter -e=text -E=text -i?text",
    "php|lua|luajit|Rscript|R|julia|ipython|tclsh|groovy|elixir|erl|java|swift": "run interpreter",
    "deno": "run interpreter",
    "deno install|add|cache|upgrade|publish": "net run",
    # Python
    "pip|pipx": "run -V:dry",
    "pip list": f"{_LOOK} -o,--outdated:net -u,--uptodate:net --log=out",
    "pip show|freeze|check|inspect|debug|hash|help": f"{_LOOK} --log=out",
    "pip config|cache": "write",
    "pip config|cache list|get|dir|info": _LOOK,
    "pip install|download|wheel": (
        "net run --no-index:offline -r,--requirement=in -c,--constraint=in -e,--editable=path -t,--target=out "
        "-i,--index-url=url --extra-index-url=url -U,--upgrade"
    ),
    "pip index|search": "net <text>...",
    "pipx install|upgrade|inject": "net run",
    "pipx run": "net run <cmd> --spec=text",
    "uv": f"run interpreter {_UV_FLAGS}",
    "uv run": (
        f"project strict <cmd> {_UV_FLAGS} --frozen --locked --no-sync --no-project --active --all-extras --all-groups "
        "--all-packages --dev --no-dev --extra=text --group,--no-group,--only-group=text --package=text "
        "--isolated:run --with=text:net+run "
        "--with-requirements=in:net+run --env-file=in:run -m,--module:run -s,--script:run"
    ),
    "uv add|remove|sync|lock|publish|build|self": f"net run {_UV_FLAGS}",
    "uv pip|python|tool": "run",
    "uv pip|python|tool install|sync|compile|upgrade": f"net run {_UV_FLAGS} -r,--requirement=in --no-index:offline",
    "uv pip|python|tool list|show|freeze|tree|check|find|dir": f"{_LOOK} --outdated:net",
    "uv tool run": "net run <cmd> --from=text --with=text --offline:offline",
    "uvx": "net run <cmd> --from=text --with=text -p,--python=text --offline:offline",
    "pipenv|pdm|hatch|rye|pixi|conda|mamba|micromamba": "run",
    "poetry": "run -C,--directory=dir -P,--project=path",
    "hatch run": "run <cmd>",
    "poetry|pipenv|pdm|rye|pixi run": "project strict <cmd>",
    "conda|mamba|micromamba run": "project strict <cmd> -n,--name=text --no-capture-output",
    "poetry|pipenv|pdm|rye|pixi|conda|mamba|micromamba install|add|update|lock|sync|create|publish|search": _FETCH,
    "conda|mamba|micromamba env": "run",
    "conda|mamba|micromamba env list": _LOOK,
    "conda|mamba|micromamba env create|update": _FETCH,
    "poetry|pdm|conda|mamba|micromamba show|list|info": f"{_LOOK} -o,--outdated,-l,--latest:net",
    "pytest|py.test": "run -k=text -m=text -p=text -n=text -o=text -W=text --tb=text",
    "ruff|mypy|pyright|ty|flake8|pylint|black|isort|bandit|coverage|tox|nox|sphinx-build|mkdocs|alembic": "run",
    "uvicorn|gunicorn|flask|django-admin|celery|jupyter|streamlit": "run",
    # JavaScript
    _NODE: f"run interpreter {_NODE_FLAGS} -v:dry",
    f"{_NODE} install|i|ci|add|update|up|upgrade|dedupe|create|publish|unpublish|login|deprecate": (
        f"{_FETCH} {_NODE_FLAGS}"
    ),
    f"{_NODE} view|info|show|search|outdated|audit|ping|whoami|dist-tag": "net <text>...",
    "npm|pnpm|yarn ls|list|ll|why|explain|root|prefix|bin|help": f"{_LOOK} {_NODE_FLAGS}",
    "npm|pnpm|yarn config|pkg": "write",
    "npm|pnpm|yarn config|pkg get|list|ls": _LOOK,
    "npm pack": "run <text:net>... --pack-destination=out",
    "bun pm": "run",
    "bun pm ls|bin|hash": _LOOK,
    "bun pm view": "net <text>...",
    "npx|bunx": _RUNNER,
    "npm exec|x": _RUNNER,
    "bun x": _RUNNER,
    "pnpm|yarn exec": f"project strict <cmd> {_NODE_FLAGS}",
    "pnpm|yarn dlx": "net run <cmd> -p,--package=text",
    "corepack|nvm|fnm|volta": "net run",
    "nvm|fnm|volta ls|list|current|which|use": "run",
    "tsc|tsgo|eslint|prettier|biome|oxlint|jest|vitest|mocha|playwright|vite|webpack|esbuild|next|turbo|nx": "run",
    # Go
    "go": "run go -C=dir",
    "go version|doc|help": f"go {_LOOK} -http:job",
    "go env": f"go {_LOOK} -w:write -u:write",
    "go list": "go unsure -u:net -versions:net -f=text -toolexec=text:run -export:run -mod=text",
    "go get|install": f"net run go {_GO_TOOLS}",
    "go mod|work": "write",
    "go mod download|tidy|vendor": "net write",
    "go mod graph|why|verify": _LOOK,
    "go test|build|vet|run|generate": (
        f"run go {_GO_TOOLS} -run=text -bench=text -tags=text -ldflags=text -o=out -C=dir"
    ),
    "gofmt|gofumpt|goimports": (
        "go <in>... -w:inplace -r=text -local=text -cpuprofile,-memprofile,-trace=out -l -d -s -e"
    ),
    "golangci-lint|staticcheck|gotestsum|goreleaser": "run",
    # Rust
    "cargo": f"run {_CARGO_FLAGS} --color=text -V:dry",
    "cargo add|install|fetch|update|search|info|publish|login|yank|vendor|audit|outdated": (
        f"net run {_CARGO_FLAGS} --list:offline"
    ),
    "cargo version|locate-project|pkgid|help": _LOOK,
    "rustup": "net run -V:dry+offline",
    "rustup default": "<text:net+write>... unsure",
    "rustup toolchain|target|component|override": "net run",
    "rustup toolchain|target|component|override list": _LOOK,
    "rustup run": "run <text> <cmd> --install:net",
    "rustup show|which": _LOOK,
    "rustc|rustfmt": "run -V:dry",
    # Others
    "make|gmake": "run -C,--directory=dir -f,--file,--makefile=in -j,--jobs?text -E,--eval=text:run",
    "ninja": "run -C=dir",
    "cc|gcc|g++|c++|clang|clang++|ld|as|javac|kotlinc|zig|nvcc|protoc": "run go -o=out",
    "cmake|ctest|meson|bazel|just|task|rake|rspec|rubocop|rails|phpunit|gradle|mvn|sbt|clang-tidy|xcodebuild": "run",
    "clang-format": "go <in>... -i:inplace unsure",
    "shfmt": "<in>... -w,--write:inplace -i,--indent=text",
    "shellcheck|yamllint|hadolint|actionlint|pkg-config": "unsure",
    "gem|bundle|composer|dotnet|mix|pod|flutter|dart|mise|asdf|pyenv|rbenv": "run",
    "gem|bundle|composer|dotnet|mix|pod|mise|asdf|pyenv|rbenv install|update|add|require|restore|deps.get|push": _FETCH,
    "gem|bundle|mise|asdf|pyenv|rbenv list|ls|which|current|versions|show": f"{_LOOK} -r,--remote:net",
    "bundle exec": "project strict <cmd>",
    "mise exec|x": "run <cmd>",
    "flutter|dart pub": "net run",
}
