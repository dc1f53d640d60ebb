"""Every secret here is made up, and is put together at run time so that scanners leave this file alone."""

import base64
import random
import string

import pytest

from sandbox.approval import Answer
from sandbox.audit.redact import MARK, Redactor, _matcher
from sandbox.model import Change, ChangeKind, Lane, Origin

_random = random.Random(1)


def noise(count, letters=string.ascii_letters + string.digits):
    return "".join(_random.choices(letters, k=count))


HEX = "0123456789abcdef"
GITHUB = "ghp" + "_" + noise(36)
TOKENS = [
    GITHUB,
    "github_pat" + "_" + noise(22) + "_" + noise(59),
    "AKIA" + noise(16, string.ascii_uppercase),
    "sk-" + "ant-api03-" + noise(40) + "-" + noise(50),
    "sk-" + "proj-" + noise(48),
    "sk_" + "live_" + noise(24),
    "xox" + "b-1234-5678-" + noise(24),
    "glpat" + "-" + noise(20),
    "AIza" + noise(35),
    "hf" + "_" + noise(34),
    "npm" + "_" + noise(36),
    "SG." + noise(22) + "." + noise(43),
    "SK" + noise(32, HEX),
    noise(32, HEX) + "-us12",
    "sq0csp" + "-" + noise(43),
    "eyJ" + noise(20) + ".eyJ" + noise(30) + "." + noise(43),
    "AKC" + noise(70),
    "AC" + noise(32, HEX),
    "M" + noise(23) + "." + noise(6) + "." + noise(38),
    noise(86, HEX) + "==",
    "https://hooks.slack.com/services/T" + noise(8) + "/B" + noise(8) + "/" + noise(24),
]
KEY_LINES = [base64.b64encode(_random.randbytes(48)).decode() for _ in range(50)] + ["Zm9vYmFyYmF6cQ=="]
KEY = "-----BEGIN RSA PRIVATE" + " KEY-----\n" + "\n".join(KEY_LINES) + "\n-----END RSA PRIVATE" + " KEY-----\n"


@pytest.mark.parametrize("token", TOKENS)
def test_a_token_is_known_by_its_shape(token):
    assert Redactor().text(f"é \udcff deploy {token} now") == f"é \udcff deploy {MARK} now"


@pytest.mark.parametrize(
    "template",
    [
        "PASSWORD={} ./run",
        "export DB_PASSWORD='{}'; ls",
        'export MY_SERVICE_TOKEN="{}" && ls',
        "PGPASSWORD={} psql",
        "MYSQL_PWD={} mysql",
        "STRIPE_KEY={} node app.js",
        "AWS_SECRET_ACCESS_KEY={} aws s3 ls",
        "aws configure set aws_secret_access_key {}",
        "tool --password {} --verbose",
        "tool --api-key={} x",
        "mysql -u root -p{} db",
        "sshpass -p {} ssh host",
        "docker login -u me -p {} example.com",
        "redis-cli -h db -a {} ping",
        "curl -su admin:{} example.com",
        "curl example.com \\\n  --user 'admin:{}'",
        "curl -H 'Authorization: Bearer {}' example.com",
        'curl -H "Authorization: Basic {}" example.com',
        "curl -H 'X-Api-Key: {}' example.com",
        "curl -H 'Cookie: {}' example.com",
        "curl 'https://example.com/?access_token={}&page=2'",
        'curl -d "{{\\"password\\": \\"{}\\"}}" example.com',
        "git clone https://me:{}@example.com/repo.git",
        "psql postgres://me:{}@db/app",
        "openssl rsa -passin pass:{} -in a.pem",
        "machine example.com login me password {}",
        "CREATE USER me IDENTIFIED BY '{}';",
        '{{"client_secret": "{}", "id": 1}}',
        '{{"apiKey":"{}"}}',
        "db:\n  password: {}\n  port: 1",
        "+password = {}\n",
        'SECRET_KEY: str = "{}"',
        "//registry.example.com/:_authToken={}",
    ],
)
def test_a_plain_secret_is_known_by_its_place(template):
    secret = "sid=Tr0ub4dor" if "Cookie" in template else "Tr0ub4dor"
    assert Redactor().text(template.format(secret)) == template.format(MARK)


@pytest.mark.parametrize(
    ("before", "secret"),
    [
        ("the aws key is ", noise(40)),
        ("jfrog login\n", "AP6" + noise(24)),
        ("cloudant_pw ", noise(24, string.ascii_lowercase)),
        ("ibm_iam_key :: ", noise(44)),
        ("sl_key ", noise(64, HEX)),
        ("NPM TOKEN ", "-".join(noise(count, HEX) for count in (8, 4, 4, 4, 12))),
        ("https://api.softlayer.com/soap/v3.1/", noise(64, HEX)),
    ],
)
def test_a_token_with_no_prefix_is_known_by_what_stands_before_it(before, secret):
    assert Redactor().text(before + secret) == before + MARK


@pytest.mark.parametrize("secret", ["correct horse battery", "p@ss;w0rd&(x)", "pässwörd", "$2b$12$abc"])
def test_a_quoted_secret_goes_whole(secret):
    assert Redactor().text(f"PASSWORD='{secret}' run") == f"PASSWORD='{MARK}' run"


@pytest.mark.parametrize(
    "text",
    [
        "git show 3f786850e387550fdab836ed7e6dc881de23001b",
        "sha256sum: " + "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
        "grep -rn password src/ && cat docs/tokens.md",
        "grep -l 'BEGIN RSA PRIVATE KEY' -r . ; rm -r build",
        'TOKEN=$(cat file) API_KEY=$KEY PASSWORD="${PW}" run',
        'curl -H "Authorization: Bearer $TOKEN" https://example.com:8443/a@b',
        "llm --max-tokens 100 max_tokens=100 --password-stdin --token --help",
        "token = lexer.next_token()\ndef login(password: str, token=None): ...",
        "if password == other: sorted(rows, key=len)",
        "mkdir -p build && docker run -p 80:80 -u 1000:1000 app",
        "src/main/java/com/example/application/service/UserAccountServiceImplementation.java",
        "pytest tests/test_a_very_long_name_of_a_module.py::test_that_something_holds PWD=/srv",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert Redactor().text(text) == text


@pytest.mark.parametrize(
    "text",
    [
        KEY,
        KEY.replace("\n", "\\n"),
        "".join(f"+{line}\n" for line in KEY.splitlines()),
        "".join(f"{number:>6}\t{line}\n" for number, line in enumerate(KEY.splitlines(), 1)),
        KEY[:900],
        "\n".join(KEY_LINES[10:16]),
    ],
    ids=["whole", "in json", "in a diff", "numbered", "its start", "a hunk of it"],
)
@pytest.mark.parametrize("limit", [512, 10_000])
def test_no_line_of_a_private_key_is_kept(text, limit):
    kept = Redactor().text(text, limit)
    assert not [line for line in KEY_LINES if line[:12] in kept or line[-12:] in kept]


def test_a_secret_that_lies_across_a_cut_leaves_no_piece():
    for padding in range(60, 110):
        text = " " * padding + GITHUB + " " * 5000 + GITHUB + " " * padding
        assert Redactor().text(text, 200).replace(MARK, "").split() == [f"[{len(text) - 200:,}", "characters", "cut]"]


def test_arguments_are_also_known_by_their_names():
    args = {"note": "use opensesame", "login": {"user": "me", "password": "opensesame"}, "max_tokens": 5, GITHUB: 1}
    kept = {"note": f"use {MARK}", "login": {"user": "me", "password": MARK}, "max_tokens": 5, MARK: 1}
    assert Redactor().arguments(args) == kept


def test_a_secret_reaches_the_disk_through_no_field(recorder):
    rule = Origin(f"bash: deploy {GITHUB}", "policy.yaml", 1)
    call = recorder.begin(f"deploy {GITHUB}", tool=GITHUB, action="ask", rule=rule, cwd=f"/{GITHUB}", run=GITHUB)
    recorder.log.approval(call, Answer("once", GITHUB), 1, None)
    recorder.log.connection(call, f"{GITHUB}.example.com", 443, f"denied {GITHUB}", rule)
    change = Change(GITHUB, ChangeKind.LINK, f"+{GITHUB}", f"-> {GITHUB}")
    recorder.finish(call, "ok", GITHUB, (GITHUB,), Lane.WRITE, changes=(change,), notes=(GITHUB,))
    assert GITHUB[8:24].lower().encode() not in recorder.stored().lower()
    assert recorder.entries()[0].args["command"] == f"deploy {MARK}"


def test_a_password_from_the_command_is_also_taken_out_of_its_output(recorder):
    recorder.call("PASSWORD=Tr0ub4dor printenv PASSWORD", {"output": "Tr0ub4dor\n"})
    assert b"tr0ub4dor" not in recorder.stored().lower()


def test_the_policy_is_redacted_too(recorder, tmp_path):
    from sandbox.policy import PolicySource

    (tmp_path / "policy.yaml").write_text(f"extends: default\nenv: {{DEPLOY: {GITHUB}}}\n")
    recorder.policy = PolicySource(recorder.workspace, tmp_path / "policy.yaml").current()
    recorder.call()
    assert b"DEPLOY" in recorder.stored() and GITHUB.encode() not in recorder.stored()


def test_the_quick_look_never_passes_over_what_a_pattern_would_find():
    pieces = [
        *TOKENS,
        "-p",
        "-u",
        "a:b",
        "=",
        ": ",
        " ",
        " ",
        "'",
        "\n",
        "://",
        "@",
        "Tr0ub4dor",
        "curl",
        "mysql",
        "_KEY",
    ]
    pieces += ["Password", "--pass", "Bearer", "?sig=", "_auth", "login", "sshpass", "identified by", "xoxb-1-a"]
    chooser, everything = random.Random(2), _matcher(True)
    for _ in range(3000):
        text = "".join(chooser.choices(pieces, k=chooser.randint(1, 6)))
        assert (MARK in Redactor().text(text, 10_000)) == any(everything.spans(text.encode())), text
