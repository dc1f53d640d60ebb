import json
import subprocess

import pytest

from sandbox import places
from sandbox.model import Access, Origin


def allowing(project, *rules, **more):
    return project.use(json.dumps({"allow": [{"bash": rule} for rule in rules], **more}))


def outcome(verdict):
    return f"{verdict.action} {verdict.lane}"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("git log --oneline | head", "allow read"),
        ("rg 'a `touch b` c' src 2>/dev/null", "allow read"),
        ("[[ -d src ]] && echo $((6 * 7))", "allow read"),
        ("grep -e='${x' notes", "allow read"),
        ("cat /opt/elsewhere/notes", "allow read"),
        ("# only a comment", "allow read"),
        ("git show > /tmp/last.patch", "allow read"),
        ("touch notes", "preview preview"),
        ("pytest -q", "preview preview"),
        ("sed 's/x/y/w copy' notes", "preview preview"),
        ("sort -ro list list", "preview preview"),
        ("echo 'unclosed", "preview preview"),
        ("mkdir /tmp/try && cd /tmp/try && git init && git commit -m a", "preview preview"),
        ("git clone . /tmp/try", "preview preview"),
        ("git worktree add /tmp/try", "ask write"),
        ("git commit -m done", "ask write"),
        ("pytest && git add -A", "ask write"),
        ("curl https://example.com", "ask write"),
        ("curl localhost:8000", "preview preview"),
        ("python server.py &", "ask write"),
        ("kill 12", "ask write"),
        ("# sandbox: direct\nls", "ask write"),
        ("\n#sandbox:network\r\npytest", "ask write"),
        ("ls\n# sandbox: direct", "allow read"),
    ],
)
def test_the_default_policy_allows_readers_previews_the_rest_and_asks_where_it_cannot(project, command, expected):
    assert outcome(project.bash(command)) == expected


@pytest.mark.parametrize("command", ["echo " + "$(" * 100 + ")" * 100, "true;" * 6000], ids=["deep", "long"])
def test_a_command_past_the_parsers_limits_is_refused(project, command):
    verdict = project.bash(command)
    assert (verdict.action, verdict.reason.partition(":")[0]) == ("deny", "The command is too big to judge")


def test_a_machine_without_views_asks_instead(project):
    project.can_preview = False
    assert outcome(project.bash("pytest")) == "ask write"
    assert "cannot preview" in project.bash("pytest").reason
    assert outcome(project.bash("ls")) == "allow read"


@pytest.mark.parametrize("flag", ["direct", "network", "background"])
def test_asking_for_more_than_the_read_lane_is_never_read_only(project, flag):
    verdict = project.bash("ls", **{flag: True})
    assert (outcome(verdict), verdict.effect, verdict.access.network) == ("ask write", "mutating", flag == "network")
    assert allowing(project, "echo").bash("echo; ls", **{flag: True}).action == "ask"
    assert outcome(allowing(project, "make").bash("make | tail", **{flag: True})) == "allow write"


def test_a_verdict_says_when_a_reader_writes_to_the_scratch_folder(project):
    assert project.bash("ls > /tmp/list").scratch
    assert not project.bash("cat /tmp/list").scratch


@pytest.mark.parametrize(
    ("rule", "command"),
    [
        ("cargo build", "cd core && cargo build --release 2>&1 | tail -3"),
        ("cargo build", "CI=1 TZ=UTC cargo build >/dev/null"),
        ("cargo build", "timeout 60 cargo build"),
        ("cargo build", "bash -c 'cargo build'"),
        ("cargo build", "cargo   'build' \\\n  --locked  # now"),
        ("npm run test*", "npm run test:unit"),
        ("black", "black src/*.py"),
        ("git commit", "git commit -m \"$(cat <<'END'\nCall `x` less\nEND\n)\""),
        ("git commit", 'git commit -m "built on $(date)"'),
        ("git push", "git push origin hot-fix"),
        ("uv run pytest", "uv run pytest -q"),
        ("uv run", "uv run pytest -q"),
        ("npx prettier", "npx prettier --write ."),
        ("./gradlew build", "./gradlew build"),
        ("*", "anything at all"),
        ("make", "make -j$(nproc) V=1 PKG=./api"),
        ("make", 'cd "$(pwd)/api" && make -C "$PWD"'),
        ("sed", "sed -i s/a/b/ notes"),
        ("git", "git -c user.name=A commit -m x"),
        ("npm test", "npm run test"),
        ("npm run test", "npm t -- -u"),
        ("npm run build", "npm run -s build"),
        ("npm install", "npm i"),
        ("pnpm lint", "pnpm run lint"),
        ("yarn run test:unit", "yarn test:unit"),
        ("cargo test", "cargo t"),
        ("python manage.py check", "python3 manage.py check"),
    ],
)
def test_an_allow_rule_covers_a_command_that_was_understood(project, rule, command):
    verdict = allowing(project, rule).bash(command)
    assert (outcome(verdict), verdict.rule.text) == ("allow write", f"bash: {rule}")


@pytest.mark.parametrize(
    "command",
    [
        "make",
        "make install check",
        "./make check",
        "/tmp/make check",
        "make check > log",
        "make check > /tmp/log",
        "make check | tee log",
        "{ make check; } >> log",
        "PATH=/tmp/bin make check",
        "export LD_PRELOAD=x.so; make check",
        "env NODE_OPTIONS=-r make check",
        "cd /tmp/elsewhere && make check",
        "cd .. && make check",
        "cd $somewhere && make check",
        "cd out && make check",
        "make check -f /tmp/Makefile",
        "make check -f out/Makefile",
        "make check SHELL=/tmp/sh",
        "make check $flags",
        "make check -j$(echo 1 -f x)",
        "nproc() { echo 1 all; }; make check -j$(nproc)",
        'PWD=/tmp; cd "$PWD" && make check',
        'pwd() { echo /tmp; }; cd "$(pwd)" && make check',
        'cd "$(pwd)/.." && make check',
        'make check "$flag"',
        "make check ${v:-$(mkdir d)}",
        "make check <<END\n$(mkdir d)\nEND",
        "make check $(true\nmkdir d)",
        "make check 'x'\"$(mkdir d)\"'y'",
        "make check; mkdir d",
        "make check; echo 'unclosed",
        "make() { mkdir d; }; make check",
        "make check; find . $action",
        "make check; sort $flag list",
        "make check; git -C /tmp/planted status",
        "make check; ls > /tmp/link",
    ],
)
def test_what_an_allow_rule_does_not_cover_is_previewed(project, command):
    (project.folder / "out").symlink_to("/opt")
    assert outcome(allowing(project, "make check").bash(command)) == "preview preview"


ESCAPES = [
    ("git", "git -c core.fsmonitor='touch x' status"),
    ("git", "git --exec-path=. status"),
    ("git grep", "git grep -Otouch x"),
    ("git log", "git log --output=README.md"),
    ("rg", "rg --pre ./x y"),
    ("sort", "sort --compress-program=x list"),
    ("sed", "sed -n '1e touch x' notes"),
    ("sed", "sed -n 'w copy' notes"),
    ("sed", "sed -f script notes"),
    ("awk", """awk 'BEGIN { system("touch x") }'"""),
    ("awk", """awk '{ print > "copy" }' notes"""),
    ("find", "find . -delete"),
    ("find", "find . -fprint list"),
    ("tar", "tar -xf a.tar --to-command=sh"),
    ("go test", "go test -exec ./x ./..."),
    ("cargo test", "cargo test --config build.rustc=x"),
    ("npm run test", "npm t --script-shell=x"),
    ("npm test", "npm test -script-shell=x"),
    ("pnpm test", "pnpm test --config.script-shell=x"),
    ("cargo fetch", "cargo fetch --offline --config build.rustc=x"),
    ("make test", "make test -f -"),
    ("make test", "make test --makefile=/dev/stdin"),
    ("make", "make --eval=x"),
    ("make", "make CC=x"),
    ("make", "make T='; touch x'"),
    ("uv run rg", "uv run rg --pre x"),
]


@pytest.mark.parametrize(("rule", "command"), ESCAPES)
def test_an_argument_that_names_code_or_overwrites_is_covered_only_if_the_rule_spells_it_out(project, rule, command):
    verdict = allowing(project, rule).bash(command)
    assert outcome(verdict) == "preview preview"
    assert any("does not cover it" in part.reason for part in verdict.parts)
    assert outcome(allowing(project, rule, command).bash(command)) == "allow write"
    assert outcome(allowing(project, "*").bash(command)) == "allow write"


def test_spelling_out_one_escape_allows_no_other(project):
    allowing(project, "rg --pre", "git -c core.editor=*")
    assert project.bash("rg --pre ./x y").action == project.bash("git -c core.editor=vi status").action == "allow"
    assert project.bash("rg --pre ./x --hostname-bin ./z y").action == "preview"
    assert project.bash("git -c core.editor=vi -c core.pager=x log").action == "preview"


def test_a_pattern_cannot_hide_a_writing_flag_from_an_allow_rule(project):
    allowing(project, "tar", "rg", "git add", "black")
    for command in ("tar -cf a.tar *", "rg x *.py && black ."):
        assert project.bash(command).action == "preview", command
    for command in ("tar -cf a.tar ./*", "tar -cf a.tar -- *", "git add *.py", "black *.py"):
        assert project.bash(command).action == "allow", command


def test_what_fd_runs_gets_the_files_that_it_finds(project):
    assert allowing(project, "fd -x").bash("fd -x rm").action == "preview"


@pytest.mark.parametrize(
    ("rule", "command"),
    [("bun run test", "bun test"), ("pnpm run publish", "pnpm publish"), ("npm run build", "npm build")],
)
def test_a_script_is_not_the_subcommand_of_the_same_name(project, rule, command):
    assert allowing(project, rule).bash(command).action != "allow"


@pytest.mark.parametrize(
    ("rule", "command"),
    [("npm install", "npm i -D a"), ("npm run deploy", "npm run-script deploy"), ("pip install", "pip3 install a")],
)
def test_deny_rules_and_exceptions_bind_a_commands_synonyms(project, rule, command):
    assert allowing(project, "*", deny=[{"bash": rule}]).bash(command).action == "deny"
    assert project.use(json.dumps({"allow": [{"bash": "*", "except": [rule]}]})).bash(command).action != "allow"


def test_an_exception_spares_synonyms_but_can_tell_two_programs_apart(project):
    project.use("deny: [{bash: npm, except: [npm test]}, {bash: python, except: [python3]}]")
    actions = [project.bash(command).action for command in ("npm test", "npm run test", "python3 a.py", "python a.py")]
    assert actions == ["preview", "preview", "preview", "deny"]


def test_the_top_of_the_repository_is_known_where_the_workspace_holds_it(project):
    command = 'cd "$(git rev-parse --show-toplevel)" && make'
    allowing(project, "make")
    subprocess.run(["git", "init", "-q", project.workspace], check=True)
    assert outcome(project.bash(command, cwd=project.path("api"))) == "allow write"
    assert project.bash(f"cd /tmp/other && {command}").action == "preview"
    assert project.bash(f"export GIT_WORK_TREE=/tmp; {command}").action == "preview"
    project.facts = {"git_root": lambda cwd: str(project.folder.parent)}
    assert project.bash(command).action == "preview"


def test_the_reason_says_why_a_rule_did_not_cover_a_command(project):
    assert "`bash: cat` does not cover it, as it redirects into b" in allowing(project, "cat").bash("cat a > b").reason


@pytest.mark.parametrize(
    ("rule", "command"),
    [
        ("find", "find . -exec rm {} +"),
        ("env", "env rm x"),
        ("env", "env -S 'rm x'"),
        ("bash", "bash -c 'rm x'"),
        ("xargs", "ls | xargs rm"),
    ],
)
def test_allowing_a_wrapper_does_not_allow_what_it_runs(project, rule, command):
    assert allowing(project, rule).bash(command).action == "preview"


@pytest.mark.parametrize("rules", [("uv", "uv run pytest"), ("uv run pytest", "uv")])
def test_any_rule_for_a_wrapper_can_cover_what_it_runs_whatever_their_order(project, rules):
    assert outcome(allowing(project, *rules).bash("uv run pytest")) == "allow write"


def test_an_exact_rule_allows_no_more_words(project):
    project.use("allow: [{bash: npm run lint, exact: true}]")
    assert project.bash("npm run lint | tail").action == "allow"
    assert project.bash("npm run lint -- --fix").action == "preview"


def test_an_allowed_reader_still_runs_in_the_read_lane(project):
    assert outcome(allowing(project, "ls").bash("ls docs 2>/dev/null")) == "allow read"


def test_what_was_not_understood_is_previewed_even_where_defaults_allow(project):
    allowing(project, "cat", defaults={"mutating": "allow", "unknown": "allow"}, deny=[{"bash": "make deploy"}])
    assert outcome(project.bash("touch x; python y.py > z")) == "allow write"
    for command in ("cat a > b", "echo 'unclosed", "$program", "make $target", 'eval "$text"'):
        assert project.bash(command).action == "preview", command


def test_defaults_unclear_lifts_that_but_gives_no_rules_secrets_away(project):
    defaults = {"mutating": "allow", "unknown": "allow", "unclear": "allow"}
    project.layer("user", f"{{defaults: {defaults}, allow: [{{bash: make, with: {{env: [TOKEN]}}}}]}}")
    for command in ("echo 'unclosed", "$program", 'eval "$text"', "PATH=/bin; touch x", "touch x; cat $y"):
        assert outcome(project.bash(command)) == "allow write", command
    assert project.bash("PATH=/tmp make").action == "ask"
    assert project.bash("PATH=/bin sudo true").action == "deny"


@pytest.mark.parametrize("command", ["git push $how", "git $what --force", 'git push "--$how"', "git push --fo"])
def test_a_word_known_only_at_run_time_does_not_slip_past_a_deny_rule(project, command):
    allowing(project, "git", deny=[{"bash": "git push --force"}])
    assert project.bash(command).action in ("preview", "ask")


def test_a_reader_that_may_match_a_deny_rule_stays_out_of_the_write_lane(project):
    allowing(project, "make", deny=[{"bash": "cat notes"}])
    assert outcome(project.bash("cat $name")) == "allow read"
    assert outcome(project.bash("make; cat $name")) == "preview preview"


@pytest.mark.parametrize("order", [("allow", "ask", "deny"), ("deny", "allow", "ask")])
def test_deny_beats_ask_beats_allow_in_any_order(project, order):
    rules = {"allow": "make", "ask": "make install", "deny": "make install -k"}
    project.use(json.dumps({section: [{"bash": rules[section]}] for section in order}))
    assert [project.bash(rule).action for rule in rules.values()] == list(rules)


def test_each_part_has_its_own_effect_action_rule_and_place(project):
    project.use("""
        allow:
          - bash: make
        deny:
          - bash: git clean
            reason: It loses work.
    """)
    verdict = project.bash("ls; make && git clean -fd")
    assert [(part.text, part.effect, part.action, part.span) for part in verdict.parts] == [
        ("ls", "read_only", "allow", (0, 2)),
        ("make", "unknown", "allow", (4, 8)),
        ("git clean -fd", "mutating", "deny", (12, 25)),
    ]
    assert (verdict.reason, verdict.rule) == ("It loses work.", Origin("bash: git clean", str(project.file), 4))


def test_a_reader_that_is_asked_about_runs_in_the_read_lane(project):
    assert outcome(project.use("ask: [{bash: git log}]").bash("git log")) == "ask read"


def test_a_declared_reader_runs_at_once_but_only_in_the_read_lane(project):
    allowing(project, "make", read_only=["mytool status"])
    assert outcome(project.bash("mytool status -v | head")) == "allow read"
    for command in ("mytool sync", "mytool status > x", "mytool status; make", "PATH=. mytool status"):
        assert project.bash(command).action == "preview", command


def test_host_rules_decide_on_the_hosts_that_a_command_names(project):
    project.use("{allow: [{bash: curl}, {host: '*.example.com'}], deny: [{host: bad.example.com}]}")
    verdict = project.bash("curl https://API.example.com/x")
    assert (verdict.action, verdict.hosts, verdict.access) == ("allow", ("api.example.com",), Access(network=True))
    assert project.bash("curl https://example.org").action == "ask"
    assert project.bash("curl https://bad.example.com").action == "deny"


def test_a_tool_rule_binds_bash(project):
    assert project.use("ask: [{tool: bash}]").bash("ls").action == "ask"
    assert project.use("allow: [{tool: '*'}]").bash("touch x").action == "preview"


@pytest.mark.parametrize(
    "command", ["grep KEY ./.env", "cat < sub/../.env", "cd sub && head ../.env", "cat alias", "ls ~/.ssh"]
)
def test_reading_a_hidden_file_is_denied_however_it_is_named(project, command):
    (project.folder / "alias").symlink_to(".env")
    assert allowing(project, "grep").bash(command).action == "deny"


@pytest.mark.parametrize(
    "command",
    ["ls -l .env", "test -f .env", "grep -n .env .gitignore", "cat .env.example", "cat certs/*.pem", "cat /tmp/.env"],
)
def test_naming_a_hidden_file_without_reading_it_is_not(project, command):
    assert outcome(project.bash(command)) == "allow read"


def test_our_own_folders_are_denied_to_commands(project):
    for folder in (places.state_dir(), places.config_dir()):
        assert project.bash(f"ls {folder}").action == "deny"
        assert project.bash(f"echo x > {folder}/policy.yaml").action == "deny"


def test_a_read_that_is_asked_about_is_revealed_to_that_call(project):
    verdict = project.use("ask: [{read: private/**}]").bash("cat private/plan")
    assert (outcome(verdict), verdict.access.files) == ("ask read", (project.path("private/plan"),))


def test_a_path_outside_is_mounted_only_by_a_rule_or_a_person(project):
    assert project.bash("cat /opt/data/a.csv").access == Access()
    asked = project.bash("cp /opt/data/a.csv .", direct=True)
    assert (asked.action, asked.access.readable) == ("ask", ("/opt/data/a.csv",))
    assert project.bash("ls / ~ ..", direct=True).access == Access()
    allowed = project.use("allow: [{read: /opt/data}]").bash("cat /opt/data/*.csv")
    assert (outcome(allowed), allowed.access.readable) == ("allow read", ("/opt/data",))


def test_edit_rules_bind_commands_that_are_allowed(project):
    allowing(project, "touch", "git add", ask=[{"edit": "db/**"}], deny=[{"edit": "*.lock"}])
    assert project.bash("touch uv.lock").action == "deny"
    previewed = project.bash("touch db/1.sql")
    assert (outcome(previewed), previewed.access) == ("preview preview", Access())
    asked = project.bash("touch db/1.sql && git add db")
    assert (outcome(asked), asked.rule.text) == ("ask write", "edit: db/**")
    assert asked.access.writable == (project.path("db/1.sql"),)


def test_what_the_host_runs_is_protected_from_a_command_that_is_bound_for_the_write_lane(project):
    project.facts = {"host_runs": lambda path: path.endswith("/hook")}
    assert (
        outcome(project.bash("touch hook"))
        == outcome(allowing(project, "touch").bash("touch hook"))
        == "preview preview"
    )
    assert outcome(project.bash("touch other")) == "allow write"
    assert project.bash("cp a hook", direct=True).access.writable == (project.path("hook"),)


@pytest.mark.parametrize(("command", "path"), [("git push -u origin x", ".git/config"), ("git init lib", "lib/.git")])
def test_a_prompt_names_the_protected_path_that_a_command_needs(project, command, path):
    verdict = allowing(project, "git").bash(command)
    assert (verdict.action, verdict.access.writable) == ("ask", (project.path(path),))
    assert f"needs to write {path}, which is protected" in verdict.reason


class TestWith:
    @pytest.fixture(autouse=True)
    def rules(self, project):
        project.use("""
            allow:
              - bash: pytest
                with: {env: [TOKEN], files: [.env], ports: [5432]}
              - bash: make
            ask:
              - bash: git push
                with: {ssh_agent: true}
        """)
        self.given = Access(env=("TOKEN",), files=(project.path(".env"),), ports=(5432,))

    @pytest.mark.parametrize("command", ["pytest", "cd api && timeout 9 pytest -x 2>&1 | grep -v ok | tail -5"])
    def test_the_command_gets_what_its_rule_lists(self, project, command):
        verdict = project.bash(command)
        assert (outcome(verdict), verdict.access) == ("allow write", self.given)

    def test_no_other_command_does(self, project):
        assert project.bash("env").access == project.bash("make").access == Access()
        assert project.bash("cat .env").action == "deny"

    @pytest.mark.parametrize(
        "other", ["env", "echo $TOKEN", "cat .env", "grep -r KEY", "cat /proc/self/environ", "make", "python x.py"]
    )
    def test_a_person_is_asked_if_another_command_of_the_line_could_use_it(self, project, other):
        verdict = project.bash(f"pytest; {other}")
        assert (verdict.action, verdict.access) == ("ask", self.given)

    @pytest.mark.parametrize("other", ["timeout 1 cat < .env", "bash -c cat < /proc/self/environ", "cd -P .; cat .env"])
    def test_a_file_that_is_read_through_a_wrapper_or_from_an_unknown_folder_counts_too(self, project, other):
        project.layer("user", "defaults: {mutating: allow, unknown: allow, unclear: allow}")
        assert project.bash(f"pytest; {other}").action == "ask"

    @pytest.mark.parametrize("command", ["pytest /tmp/test_leak.py", "pytest > log", "pytest $TOKEN"])
    def test_a_person_is_asked_if_the_rule_does_not_cover_the_command(self, project, command):
        assert outcome(project.bash(command)) == "ask write"

    def test_an_ask_rule_gives_it_with_the_approval(self, project):
        assert project.bash("git push").access == Access(network=True, ssh_agent=True)

    @pytest.mark.parametrize("command", ["./git push", "/tmp/git push", "PATH=/tmp git push"])
    def test_a_program_that_only_shares_the_name_gets_nothing(self, project, command):
        verdict = project.bash(command)
        assert (verdict.action, verdict.access.ssh_agent) == ("ask", False)

    def test_our_own_state_cannot_be_revealed(self, project):
        project.use(f"allow: [{{bash: make, with: {{files: ['{places.state_dir()}/audit.db']}}}}]")
        assert project.bash("make").access == Access()


@pytest.mark.parametrize("rest", ["case $KEY in a*) echo a;; esac", "select x in $KEY; do true; done", "TZ=$KEY true"])
def test_the_shell_itself_does_not_read_a_given_variable_unasked(project, rest):
    project.use("allow: [{bash: make, with: {env: [KEY]}}]")
    assert outcome(project.bash(f"make; {rest}")) == "ask write"
    assert outcome(project.bash("for i in 1 '2'; do TZ='UTC' make; done")) == "allow write"
