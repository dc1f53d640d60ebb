"""What each kind of command line is classified as."""

import pytest

from sandbox.shell import runs_anything
from tests.shell.helpers import last, lines, read

CERTAINLY_READ_ONLY = r"""
    git branch --list; git tag -l; git config --get user.name
    ulimit -n 4096; ls | tee /dev/stderr
    ls -la src 2>/dev/null || echo none >&2
    cat $f | head -n "$n" | wc -l
    /usr/bin/grep -rn -e -i *.py
    grep -o x f | sort -rn -k2 -to | uniq -c
    sort -- -o
    sort src/*.txt
    rg --pretty -g '*.py' --pre-glob a b src
    rg -n x -- "$f"
    sed -n '1,20p;/w x/,+3{s/w/e/g;p}' f
    sed -e 's/[a-z]/w x/' -e '$!d' f
    awk -F: '$3 > 5 { print $1 }' f
    awk '/a|b/ { n++ } END { print n }' f
    find . -name '*.py' -not -path './a/*' -exec grep -l x {} +
    find src -name "$x" -type f
    find src -type f -exec sed -n 1p {} \;
    find . -print0 | xargs -0 -n1 wc -l
    jq -r '.a | .b' f.json
    tar tzf a.tgz
    tar -xOf a.tar b
    git status --short && git log --oneline -5 -- src
    git --no-pager -C sub diff --stat --text
    git -c color.ui=never show HEAD~1
    git branch -a -vv; git tag; git remote -v; git stash list; git worktree list; git config user.name
    GIT_PAGER=cat LC_ALL=C git log
    timeout -s KILL 5 nice -n 3 env TZ=UTC date +%s
    command -v rm
    bash -euo pipefail -c 'ls | wc -l'
    sh -c 'ls; pwd'
    [[ -f a.txt ]] && echo $((1 + 2))
    [ -f "$f" ] && [ "$a" = b ]
    for f in *.py; do echo "$f"; done
    while IFS= read -r line; do printf '%s\n' "$line"; done < f
    x=$(pwd); FILE=a; cat "$x/$FILE"
    set -euo pipefail; cd src; ls
    diff <(ls a) <(ls b)
    ls | tee /dev/stderr | tee >(wc -l)
    ls & ls & wait
    ps aux | grep x
    xxd -l 16 f
    dd if=f bs=1 count=4
"""

READ_ONLY_AS_FAR_AS_THE_TEXT_SHOWS = r"""
    rustup toolchain list; rustup default; curl -V; kubectl version --client
    sd -p a b f
    ln -sf /ws/a /dev/stdout
    xxd a /dev/stdout >&-
    ulimit -Sc unlimited
    ulimit -f 0
    xz < a
GOPATH=$(go env GOPATH) && grep -r x "$GOPATH/pkg"
tmux -V
ssh -V
python3 -V
ldconfig -p
docker compose config
kubectl config current-context
xmllint --noout a.xml
sqlite3 a.db 'with t as (select 1) select * from t'
    find $dir -name x
    find . -name $x
    find "$dir"
    sed -n "${n},$((n + 5))p" f
    sed -n 1p *.py
    sort $f
    sort "$f"
    sort --batch-size -- -o f
    sort --batch-size -k -o f
    git shortlog -n --output=f
    echo a 1<f >/dev/stdout
    echo a <f >&0 2>/dev/stdout
    RANDOM=$x
    [[ $(grep -c '[a]' f) -eq 0 ]]
    uniq src/*
    rg x *
    git log $range
    git diff "$a"
    git -C /elsewhere status
    git --git-dir=x log
    git clean -n
    git branch --list 'a*'
    ls | xargs sort
    awk '{ print ($1 > 2) }' f
    echo $((x + 1))
    echo ${a[i]} ${s:n}
    echo ${!x}
    echo "${x@P}"
    [[ $a -eq 1 ]]
    [ $x ]
    let x++
    printf "$format" a
    cat < "$f"
    git diff > /tmp/changes.patch
    mkdir -p /tmp/a && cd /tmp/a && touch b
    f=$(mktemp); echo a > "$f"
    sed -i s/a/b/ /tmp/f
    cp a /tmp/b
    FOO=1 ls
    timeout $t ls
    bash -c "ls $x"
    sh -c '[[ a > b ]]'
    bash -n run.sh
    f() { ls; }; f
    ls() { echo; }; ls
    unheard-of sub --help
    python3 --version
    cat f | python3 -m json.tool
    pip list
    git commit -h
    ip addr show
    npm ls
    go env GOPATH
    unzip -l a.zip
    gzip -dc a.gz
    sqlite3 a.db 'select 1; select 2'
"""

MUTATING = r"""
    ls | xz --files
    zstd --filelist list
    zstd --trace=log < a
    brotli --output=b < a
    goimports -memprofile=b a.go
git clean -n --no-dry-run -f
ptx -G a b
zstdcat --train a
scc -o report
date 01010101
sysctl a.b=1
openssl rand -writerand seed 1
    echo a > f
    echo a >> f
    echo a &> f
    echo a >& f
    echo a >| f
    cat <> f
    echo a > $f
    > f
    { ls; } > f
    for a in b; do ls; done > f
    exec 3> f
    echo a > /tmp/../ws/f
    echo a > /dev/sda
    rm -rf /tmp/a b
    mv /tmp/a b
    mv a /tmp/b
    cp -t . /tmp/a /tmp/b
    ln -s /tmp/a
    chmod -x f
    chmod -X f
    cp $files
    xxd a -p
    git config a.b -c
    git stash -- list
    echo a > "/dev/fd/$(echo ../../ws/f)"
    ls | tee f
    sort -o f f
    sort -uo f f
    sort f --out=f
    sort --o f g
    sort {-o,f} g
    uniq a b
    xxd -r a b
    shuf -of g
    tree -o f
    sed -i s/a/b/ f
    sed -ni.bak p f
    sed s/a/b/ f --in-pl
    sed -n 's/a/b/w out' f
    sed -e p -e '1W out' f
    sed --expr='w out' f
    sed 's/[/]/b/w out' f
    awk '{ print > "out" }' f
    awk '{ print $1,⏎$2 >> $3 }' f
    yq -i .a=1 f.yaml
    find . -delete
    find . -fprintf out %p
    find . -exec rm {} +
    x=-delete; find . $x
    ls | xargs rm
    ls | xargs -I{} cp {} {}.bak
    env -u X timeout 5 rm f
    \time -o f ls
    bash -lc 'touch f'
    eval 'touch f'
    dd if=a of=b
    tar xf a.tar
    tar -czf a.tgz src
    unzip a.zip
    gzip f
    gofmt -w a.go
    mktemp a.XXX
    git diff --output=f
    git log --outp f
    git stash show --output f
    git apply a.patch
    git clean -fd
    git clean -e -n -f
    sleep 5 &
    kill 1
    ip link set a up
    dmesg -Tc
"""

UNKNOWN = r"""
GOFLAGS=-toolexec=x go list
PYTHONPATH=. python -m json.tool a
sqlite3 a.db 'with t as (select 1) delete from u'
    unheard-of
    shutdown -h
    ./ls
    bin/cat f
    /tmp/cat f
    ./run.sh --help
    $tool a
    "$(which ls)"
    l?
    python3 -c 'print(1)'
    python3 a.py --help
    python3 -m unheard_of
    npm test
    npm run build --help
    make
    uv run ls
    source env.sh
    bash run.sh
    ls | sh
    bash --rcfile x -c ls
    eval "$x"
    env -S 'ls'
    timeout --unheard-of 5 ls
    sort --compress-program=x f
    rg --pre x a
    fd -x rm
    tar --to-command=x -tf a.tar
    tar -I x -tf a.tar
    sed -f script f
    sed 's/a/b/e' f
    sed '1e date' f
    sed "$script" f
    awk 'BEGIN { system("x") }'
    awk '{ print | "sh" }' f
    awk '{ "date" | getline d }' f
    awk -f script f
    awk 'BEGIN { system(1) }' -e 1
    sqlite3 a.db 'select 1; drop table t'
    git -c core.pager=x log
    git --exec-path=. status
    git unheard-of
    git $sub
    git grep -Ox a
    git diff --ext-diff
    PATH=/tmp ls
    PATH=/tmp; ls
    export LD_PRELOAD=x; ls
    env GIT_EXTERNAL_DIFF=x git diff
    read PATH; ls
    printf -v PATH /tmp; ls
    printf %n PATH; ls
    for PATH in /tmp; do ls; done
    : ${BASH_ENV:=x}; ls
    unset PATH; ls
    exec {PATH}</dev/null; ls
    for a in b c; do ls; PATH=/tmp; done
    read "$name"; ls
    declare -n a=PATH; a=/tmp; ls
    hash -p /tmp/x ls; ls
    BASH_CMDS[ls]=/tmp/x; ls
    shopt -s expand_aliases; ls
    set -k; ls
    PS4='$(x)'
    RANDOM=x
    x='a[$(y)]'; echo $((x))
    test -v 'a[$(y)]'
    printf -v 'a[$(y)]' b
    read 'a[$(y)]'
    declare 'a[$(y)]=1'
    ls >& '$(y)'
"""


@pytest.mark.parametrize("text", lines(CERTAINLY_READ_ONLY))
def test_a_plain_reader_is_read_only_for_certain(text):
    script = read(text)

    assert (script.effect, script.certain) == ("read_only", True), [c.reason for c in script.commands]


@pytest.mark.parametrize("text", lines(READ_ONLY_AS_FAR_AS_THE_TEXT_SHOWS))
def test_a_reader_that_could_turn_out_otherwise_is_not_certain(text):
    script = read(text)

    assert (script.effect, script.certain) == ("read_only", False), [c.reason for c in script.commands]


@pytest.mark.parametrize("text", lines(MUTATING))
def test_a_writer_is_mutating(text):
    assert read(text).effect == "mutating"


@pytest.mark.parametrize("text", lines(UNKNOWN))
def test_code_that_the_text_does_not_show_is_unknown(text):
    script = read(text)

    assert (script.effect, script.complete) == ("unknown", True)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("curl -sH 'Referer: http://a.example' -o f https://u:p@Example.com:8443/x", ("example.com",)),
        ("curl example.com/x http://localhost", ("example.com",)),
        ('curl "https://example.com/$path"', ("example.com",)),
        ('curl "https://example.com$rest"', ()),
        ("curl $url", ()),
        ("wget -O f http://example.com", ("example.com",)),
        ("git clone git@example.com:a/b.git", ("example.com",)),
        ("git push origin main", ()),
        ("git remote show origin", ()),
        ("ssh -p 22 me@example.com ls", ("example.com",)),
        ("rsync -a src example.com:dst", ("example.com",)),
        ("scp f example.com:dst", ("example.com",)),
        ("cat < /dev/tcp/example.com/80", ("example.com",)),
        ("gh pr create --body https://example.com", ()),
        ("npm --prefix web install", ()),
        ("npx tool@2", ()),
        ("python3.12 -m pip install -i https://example.com/simple a", ("example.com",)),
        (".venv/bin/pip3 install a", ()),
        ("pip list --outdated", ()),
        ("uv run --with a b", ()),
        ("go mod tidy", ()),
        ("python3 -m build", ()),
        ("cargo add a", ()),
    ],
)
def test_a_command_that_needs_the_network_says_so_and_names_its_hosts(text, hosts):
    command = next(command for command in read(text).commands if command.network)

    assert command.effect != "read_only"
    assert command.hosts == hosts


@pytest.mark.parametrize(
    "text",
    [
        "rsync -n a example.com:b",
        "tar tf example.com:a.tar",
        "xmllint https://example.com/a.xml",
        "svn cat https://example.com/a",
        "docker -H tcp://example.com ps",
        """awk 'BEGIN { getline < "/inet/tcp/0/example.com/80" }'""",
    ],
)
def test_a_reader_of_something_remote_is_not_read_only(text):
    assert (last(text).effect, last(text).network) == ("mutating", True)


def test_a_bucket_is_no_host():
    assert last("aws s3 ls s3://bucket/a").hosts == ()


@pytest.mark.parametrize(
    "text",
    ["pip install --no-index a.whl", "npm ci --offline", "npx jest", "git clone ./a b", "cargo --offline update"],
)
def test_an_offline_variant_needs_no_network(text):
    assert not any(command.network for command in read(text).commands)


@pytest.mark.parametrize(
    "text", ["curl -s localhost:3000/a", 'curl "http://127.0.0.1:$PORT"', "nc -z localhost 80", "pkill a", "make &"]
)
def test_a_command_that_touches_a_job_is_local(text):
    command = last(text)

    assert (command.local, command.network, command.hosts) == (True, False, ())
    assert command.effect != "read_only"


@pytest.mark.parametrize(
    ("text", "needs"),
    [
        ("git add -A", ()),
        ("git commit -m --dry-run", ()),
        ("git branch new", ()),
        ("git tag -a v1 -m a", ()),
        ("git stash", ()),
        ("git switch -c new", ()),
        ("git switch -c new origin/main", (".git/config",)),
        ("git branch -D old", (".git/config",)),
        ("git push -u origin main", (".git/config",)),
        ("git config user.name a", (".git/config",)),
        ("git config --unset a.b", (".git/config",)),
        ("git remote add a b", (".git/config",)),
        ("pre-commit install", (".git/hooks",)),
        ("git -C a init b", ("/ws/a/b/.git",)),
        ("git clone --depth 1 https://example.com/a/b.git", ("/ws/b",)),
    ],
)
def test_a_command_that_changes_gits_state_says_which_protected_paths_it_needs(text, needs):
    command = last(text)

    assert (command.effect, command.git_state, command.needs) == ("mutating", True, needs)


def test_the_subcommand_is_found_after_global_options():
    assert [last(text).subcommand for text in ("git -C a -c b=c push", "pnpm --filter a test", "ls a")] == [5, 3, None]


def test_programs_that_run_anything_are_told_from_the_rest():
    programs = ["python3.12", "bash", "xargs", "sed", "npx", "ssh", "ls", "pytest", "unheard-of"]

    assert [program for program in programs if runs_anything(program)] == programs[:6]
