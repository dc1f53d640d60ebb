"""Rows for git and for the tools of programming languages. `rows.py` explains the notation."""


# git, by subcommand. A subcommand with no row may be an alias, so it can run anything.

_DIFF = (
    "--output=out:escape --ext-diff:run --textconv --text --exit-code -O=in -S=text -G=text -L=text -U?text "
    "-n,--max-count=text --grep=text --author=text --since,--after=text --until,--before=text --format?text "
    "--pretty?text --oneline --stat?text --name-only --name-status --cached,--staged -p,--patch --all "
    "--show-signature:unsure"
)
_REFS = "--contains=text:dry --no-contains=text:dry --merged=text:dry --no-merged=text:dry --points-at=text:dry"
_LIST = f"-l,--list:dry {_REFS} --sort=text --format=text --color?text --column?text"
_MESSAGE = "-m,--message=text -F,--file=in"
_UPSTREAM = "-u,--set-upstream:config"
_TRANSPORT = "--upload-pack=text:run --receive-pack,--exec=text:run"
_DRY = "-n,--dry-run:dry --no-dry-run:wet"
_TRACK = "-t,--track?text:config --no-track -f,--force"

GIT_ROWS = {
    "git": (
        "configured strict <text:run> -C=dir -c=text -P,--no-pager -p,--paginate:unsure --git-dir=path:unsure "
        "--work-tree=path:unsure --no-optional-locks --literal-pathspecs --no-replace-objects --bare:unsure -v "
        "--namespace,--attr-source=text:unsure --config-env=text:run"
    ),
    "git status|ls-files|ls-tree|check-ignore|check-attr|cherry|count-objects|merge-base|show-branch": "read",
    "git rev-parse|show-ref|for-each-ref|describe|name-rev|check-ref-format|check-mailmap|var|version": "<text>...",
    "git patch-id|stripspace|show-index|get-tar-commit-id|verify-pack": "read",
    "git help|verify-commit|verify-tag": "<text>... unsure",
    "git diff|log|show|whatchanged|shortlog|rev-list|diff-tree|diff-index|diff-files|range-diff": _DIFF,
    "git blame|annotate": "<in>... --output=out:escape -L=text --contents=in",
    "git cat-file": "<text>... --textconv:unsure --filters:unsure",
    "git grep": (
        "<text> -e=text:given -f=in:given -O,--open-files-in-pager?text:run -A=text -B=text -C=text -m=text --or -n -i"
    ),
    "git fsck": "--lost-found:git",
    "git hash-object": "<in>... -w:git -t=text",
    "git merge-tree": "unsure --write-tree:git",
    "git interpret-trailers": "<in>... unsure --in-place:inplace --trailer=text",
    "git archive": f"-o,--output=out --remote=url:net {_TRANSPORT} --format=text --prefix=text unsure",
    "git format-patch": "write --stdout:dry -o,--output-directory=out --output=out",
    "git bundle|bugreport|diagnose|merge-file": "write",
    "git bundle verify|list-heads": "read",
    "git branch": (
        f"<text:git>... {_LIST} -d,--delete:config -D:config -m,--move:config -M:config -c,--copy:config -C:config "
        "-u,--set-upstream-to=text:config --unset-upstream:config --edit-description:config "
        "-t,--track?text:config --no-track -f,--force:git -a,--all -r,--remotes -v,--verbose --show-current"
    ),
    "git tag": f"<text:git>... {_LIST} {_MESSAGE} -n?text:dry -v,--verify:dry -d,--delete:git -f,--force:git",
    "git config": (
        "ordered <text> <text:config>... --get:dry --get-all:dry --get-regexp:dry --get-urlmatch:dry -l,--list "
        "--unset:config --unset-all:config --add:config --replace-all:config --rename-section:config "
        "--remove-section:config -e,--edit:config+run -f,--file=path -t,--type=text --default=text --blob=text "
        "--global --local --system --show-origin --show-scope"
    ),
    "git config get|list": "<text>...",
    "git config set|unset|rename-section|remove-section|edit": "config <text>...",
    "git remote": "<text:config>... -v,--verbose",
    "git remote get-url": "<text>...",
    "git remote show": "<text:net>... -n:offline",
    "git remote add": "config <text>... -f,--fetch:net",
    "git remote update|prune": "git net <text>...",
    "git remote set-head": "git <text>... -a,--auto:net",
    "git stash": f"git {_MESSAGE}",
    "git stash list|show": _DIFF,
    "git reflog": _DIFF,
    "git reflog expire|delete|drop|write": "git <text>...",
    "git symbolic-ref": "<text> <text:git>... -d,--delete:git -m=text",
    "git notes": "<text:git>... --ref=text",
    "git notes list|show|get-ref": "<text>...",
    "git worktree": "git",
    "git worktree list": "read",
    "git worktree add": f"git <out> <text>... -b=text -B=text --reason=text {_TRACK}",
    "git worktree remove": "git <out> -f,--force",
    "git submodule": "<text:git>...",
    "git submodule status|summary": "unsure",
    "git submodule init|sync|set-url|set-branch": "config",
    "git submodule deinit": "config <out>... -f,--force --all",
    "git submodule add|update": "config net -N,--no-fetch:offline",
    "git submodule foreach": "git run <cmd> --recursive -q,--quiet",
    "git sparse-checkout|maintenance": "config",
    "git sparse-checkout list": "read",
    "git bisect": "git <text>...",
    "git bisect log": "read",
    "git bisect run": "git run <cmd>",
    "git lfs": "git",
    "git lfs track|untrack": "<text:write>... unsure",
    "git lfs ls-files|status|env|version": "unsure",
    "git lfs install|uninstall|update": "config hooks",
    "git lfs pull|push|fetch": "git net",
    "git add|stage": f"git {_DRY} -A,--all -f,--force -u,--update -p,--patch",
    "git rm": f"git {_DRY} -f,--force -r --cached",
    "git mv": f"git {_DRY} -f,--force",
    "git clean": f"write {_DRY} -e,--exclude=text -f,--force -d -x -X",
    "git commit": (
        f"git {_MESSAGE} -a,--all -n,--no-verify --amend --dry-run:dry -C,--reuse-message=text -c=text --author=text "
        "--date=text --trailer=text --fixup=text --squash=text -S,--gpg-sign?text -s,--signoff -u?text -t,--template=in"
        " --no-dry-run:wet"
    ),
    "git checkout": f"git -b=text -B=text --orphan=text {_TRACK}",
    "git switch": f"git <text>... -c,--create=text -C,--force-create=text {_TRACK}",
    "git restore": "git -s,--source=text -S,--staged -W,--worktree",
    "git reset": "git --hard --soft --mixed",
    "git merge|cherry-pick|revert": f"git <text>... {_MESSAGE} -X,--strategy-option=text",
    "git rebase": "git <text>... -x,--exec=sh:run -i,--interactive --onto=text -X=text",
    "git apply": (
        "write <in>... --check:dry --stat:dry --numstat:dry --summary:dry --apply:write --cached:git --index:git "
        "-3,--3way:git"
    ),
    "git am|gc|prune|repack|pack-refs|update-ref|update-index|read-tree|write-tree|commit-tree|replace|rerere": "git",
    "git rerere status|diff|remaining": "read",
    "git checkout-index|mktree|mktag|fast-import|commit-graph|multi-pack-index|subtree": "git",
    "git filter-repo|mergetool|hook": "git run",
    "git difftool": "run -x,--extcmd=sh",
    "git filter-branch": (
        "git run --setup=sh --env-filter=sh --tree-filter=sh --index-filter=sh --parent-filter=sh --msg-filter=sh "
        "--commit-filter=sh --tag-name-filter=sh"
    ),
    "git init": "git -b,--initial-branch=text --template=path:run --object-format=text",
    "git clone": (
        f"git net <path> <text> {_TRANSPORT} -u=text:run -c,--config=text:run --template=path:run -b,--branch=text "
        "--depth=text -o,--origin=text --filter=text -j,--jobs=text --reference=path --shallow-since=text"
    ),
    "git fetch|pull": f"git net {_TRANSPORT} --set-upstream:config --depth=text -f,--force -p,--prune",
    "git push": (
        f"git net {_TRANSPORT} {_UPSTREAM} -f,--force --force-with-lease?text -d,--delete -n,--dry-run --no-verify "
        "-o,--push-option=text --mirror --tags"
    ),
    "git ls-remote|send-email|request-pull|svn": f"net {_TRANSPORT}",
    "pre-commit|prek|lefthook|husky": "run",
    "pre-commit|prek|lefthook|husky install|uninstall": "hooks",
    "pre-commit|prek autoupdate|install-hooks": "net write",
    "hg|jj|svn": "run",
    "hg|svn status|st|diff|info|root|cat": "<source>... unsure",
    "hg|svn push|pull|clone|checkout|update": "net write",
}


# Interpreters, package managers, compilers, linters and test runners.
# Most of them load the project's own code or write caches, so they have `run` even when they only check.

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

DEVELOPMENT_ROWS = {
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
    "pyproject-build": "net run -n,--no-isolation:offline -o,--outdir=out -C,--config-setting=text --installer=text",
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
