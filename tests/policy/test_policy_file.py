import codecs
import json
import os

import jsonschema
import pytest
import yaml

from sandbox import places
from sandbox.errors import PolicyError
from sandbox.policy import SHIPPED, Rule, dump_rules, policy_file, read_rules
from sandbox.policy.show import json_schema

EVERY_KEY = """\
version: 1
extends: [default]
allow:
  - bash: npm test
    exact: true
    with: {env: [TOKEN], files: [.env], ports: [5432], ssh_agent: true}
  - edit: docs/**
  - host: "*.example.com"
ask:
  - read: café/**
    except: [café/menu]
deny:
  - bash: git push --force
    reason: >
      Open a pull
      request.
    examples: {match: [git push origin main -f], no_match: [git push]}
  - tool: get_weather
defaults: {read_only: allow, mutating: ask, unknown: preview, host: deny, outside: ask}
read_only: [mytool status]
exempt: [.env.test]
caches: [.cache]
prompts: true
sealed: false
limits: {timeout: 1m30s, max_timeout: 1200, memory: 1.5GiB, cpus: 0.5, processes: 99, scratch: 1GB, view: 64M}
approvals: {timeout: 2 min, expiry: 1d}
undo: {size: 10MiB, age: 7 days}
image: tools:1
env: {MODE: dev, BIN: $WORKSPACE/bin}
mounts: [~/models, {path: /srv/cache, writable: true}]
publish: [3000]
"""


def test_a_version_1_file_with_every_key_loads(project):
    policy = project.use(EVERY_KEY).policy
    limits = policy.limits
    assert (limits.timeout, limits.max_timeout, limits.cpus, limits.processes) == (90, 1200, 0.5, 99)
    assert (limits.memory, limits.scratch, limits.view) == (3 << 29, 10**9, 64 << 20)
    assert (policy.approvals.timeout, policy.approvals.expiry) == (120, 86400)
    assert (policy.undo.size, policy.undo.age) == (10 << 20, 7 * 86400)
    assert (policy.image, policy.publish) == ("tools:1", (3000,))
    assert policy.env == {"MODE": "dev", "BIN": project.path("bin")}
    assert [(m.path, m.writable) for m in policy.mounts] == [(project.path("~/models"), False), ("/srv/cache", True)]


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + EVERY_KEY.encode(),
        EVERY_KEY.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF16_LE + EVERY_KEY.replace("\n", "\r\n").encode("utf-16-le"),
        codecs.BOM_UTF16_BE + EVERY_KEY.encode("utf-16-be"),
        f"---\n{EVERY_KEY}\n---\n".encode(),
    ],
    ids=["bom", "crlf", "utf-16-le", "utf-16-be", "markers"],
)
def test_a_file_gives_the_same_policy_however_it_was_saved(saved):
    assert policy_file.parse(saved, "p").document == policy_file.parse(EVERY_KEY.encode(), "p").document


@pytest.mark.parametrize("program", ["true", "yes", "no", "off", "null", "007", "1e3", "2024-01-01"])
def test_a_word_that_yaml_would_convert_means_that_program(project, program):
    assert project.use(f"deny: [{{bash: {program}}}]").bash(program).action == "deny"


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "deny:\n  # - bash: rm\nlimits:\n"])
def test_a_file_that_says_nothing_is_the_default_policy(project, text):
    assert project.use(text).bash("sudo ls").action == "deny"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("allow: []\ndenny: []", 2, "unknown key `denny`. Use `deny`"),
        ("Deny:", 1, "Use `deny`"),
        ("deny:\n  - bash: rm\n    reasn: x", 3, "Use `reason`"),
        ("deny:\n  - write: x", 2, "Use `edit`"),
        ("timeout: 5s", 1, "It belongs under `limits`"),
        ("ask:\n  - bash: gh\n    with:\n      envs: [A]", 4, "Use `env`"),
        ("deny:\n  - bash: rm\nallow: []\ndeny: []", 4, "`deny` is given twice, first on line 1"),
        ("deny:\n  - bash: rm\n    bash: mv", 3, "`bash` is given twice"),
        ("deny:\n  - bash: rm\n    read: x", 2, "both `bash` and `read`"),
        ("root: writeable", 1, "one of read-only, writable"),
        ("deny:\n  - reason: x", 2, "needs one of bash"),
        ("deny:\n  - bash:", 2, "needs one of bash"),
        ("deny:\n  - bash: ' '", 2, "blank"),
        ("deny:\n  - rm -rf", 2, "`- bash: rm -rf`"),
        ("deny:\n  - read:secrets", 2, "`- read: secrets`"),
        ("deny:\n  bash: rm", 1, "`deny` must be a list"),
        ("deny:\n  - bash: [rm, mv]", 2, "Write one rule for each"),
        ("deny:\n  - bash: rm 'x", 2, "not closed"),
        ("deny:\n  - bash: rm\n    with: {env: [A]}", 3, "takes no `with`"),
        ("deny:\n  - bash: rm\n    exact: true", 2, "for allow rules"),
        ("allow:\n  - edit: x\n    with: {env: [A]}", 2, "only a `bash` rule"),
        ("allow:\n  - tool: bash", 2, 'write `bash: "*"`'),
        ("deny:\n  - read: *.pem", 2, "in quotes"),
        ("deny:\n  - read: *secret", 2, "in quotes"),
        ("deny:\n  - read: !keep", 2, "use `except`"),
        ("deny:\n  - read: '!keep'", 2, "under `except`"),
        ("deny:\n  - read: '*.{key,pem}'", 2, "one rule for each"),
        ("deny:\n  - read: secrets\\keys", 2, "separated by /"),
        ("deny:\n  - read: “*.pem”", 2, r"'\u201c' would have to be part of the name"),
        ("deny:\n  - read: secrets\xa0", 2, r"'\xa0'"),
        ("deny:\n  - bash: git push –force", 2, "pasted"),
        ("deny:\n  - bash: git\u200b push", 2, "pasted"),
        ("deny:\n  - host: “*.example.com”", 2, "expected a host"),
        ("deny:\n  - read: a[b", 2, "not closed"),
        ("deny:\n  - read: a/../b", 2, "`..`"),
        ("deny:\n  - host: https://example.com/x", 2, "Write `example.com`"),
        ("deny:\n  - host: .example.com", 2, '"*.example.com"'),
        ("deny:\n  - host: example.com:99999", 2, "expected a host"),
        ("deny:\n\t- bash: rm", 2, "never tabs"),
        ("deny:\n  - bash: 'rm\n  - bash: mv\n", 2, "quoted scalar"),
        ("deny: []\n---\nallow: []", 3, "one YAML document"),
        ("defaults:\n  mutating: alow", 2, "Use `allow`"),
        ("limits:\n  timeout: soon", 2, "such as 90s"),
        ("limits:\n  timeout: 0", 2, "more than zero"),
        ("limits:\n  memory: 512", 2, "Give a unit"),
        ("limits:\n  processes: many", 2, "`processes`: expected a valid integer"),
        ("limits:\n  cpus: nan", 2, "`cpus`"),
        ("limits: 5", 1, "`limits` must hold keys"),
        ("env: [A=1]", 1, "name of a variable"),
        ("publish: [70000]", 1, "65535"),
        ("read_only: ['a \"b']", 1, "not closed"),
        ("- bash: rm", 1, "a policy must hold keys"),
        ("future: x\nversion: 2", 2, "Upgrade sandbox"),
        ("extends: readonly", 1, "Use `read-only`"),
        ("extends: chosen.yaml", 1, "circle"),
        ("a: " + "[" * 50 + "]" * 50, 1, "nest at most"),
        ("a: " + "[" * 100_000, 1, "nest"),
        ("deny:\n  - bash: rm\n    examples:\n      match:\n        - rm x\n        - mv x", 6, "does not match"),
        ("deny:\n  - read: a/**\n    examples: {no_match: [a/b]}", 3, "matches its `no_match` example `a/b`"),
        ("deny:\n  - host: example.com\n    examples: {match: [example.org]}", 3, "does not match"),
        ("deny:\n  - tool: a*\n    examples: {match: [b]}", 3, "does not match"),
        (b"deny:\n  - read: caf\xe9 noir\n", 2, "Save it as UTF-8"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_fault_is_an_error_with_the_file_the_line_and_what_to_do(project, text, line, cause):
    with pytest.raises(PolicyError) as caught:
        project.use(text).source.current()
    assert str(caught.value).startswith(f"{project.file}:{line}: ")
    assert cause in str(caught.value)


def test_an_error_cannot_act_on_a_terminal(project):
    with pytest.raises(PolicyError, match=r"`\\x1b\[2J`"):
        project.use('"\\e[2J": 1').source.current()


def test_aliases_cannot_multiply_without_bound(project):
    levels = "".join(f"k{n + 1}: &k{n + 1} [{', '.join([f'*k{n}'] * 9)}]\n" for n in range(12))
    with pytest.raises(PolicyError, match="at most 500,000 values"):
        project.use("k0: &k0 x\n" + levels).source.current()


def test_what_is_no_readable_file_of_a_sane_size_is_refused(project, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("gone")
    (tmp_path / "huge").write_bytes(b"#" * (policy_file.MAX_BYTES + 1))
    causes = {
        "pipe": "regular file",
        "dangling": "nowhere",
        "huge": "at most 4 MiB",
        "home": "directory",
        "x": "no such",
    }
    for name, cause in causes.items():
        with pytest.raises(PolicyError, match=cause):
            project.choose(tmp_path / name).source.current()


def test_rules_built_in_code_come_back_from_their_yaml(tmp_path):
    rules = [
        Rule(bash="yes"),
        Rule(bash="echo 'a: b' #c\n"),
        Rule(edit="**", reason="\x1b"),
        Rule(host="*.example.com"),
    ]
    (tmp_path / "rules.yaml").write_text(dump_rules(rules))
    assert read_rules(tmp_path / "rules.yaml") == rules
    assert read_rules(tmp_path / "absent.yaml") == []


def test_the_published_schema_is_the_current_one():
    assert (places.shipped_dir("policies") / "schema.json").read_text() == json_schema()


def test_the_schema_accepts_real_policies_and_flags_mistakes():
    validator = jsonschema.Draft202012Validator(json.loads(json_schema()))
    shipped = [(places.shipped_dir("policies") / f"{name}.yaml").read_text() for name in SHIPPED]
    for text in (EVERY_KEY, "deny: [{bash: true}]\nask:", *shipped):
        validator.validate(yaml.safe_load(text))
    for text in ("denny: []", "deny: [{bash: a, read: b}]", "deny: [{reason: a}]", "defaults: {unknown: maybe}"):
        assert not validator.is_valid(yaml.safe_load(text)), text
