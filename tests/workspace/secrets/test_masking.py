import base64
import json
import random
from urllib.parse import quote

import pytest

from sandbox.model import Captured
from sandbox.workspace.mounts.gitfiles import split_credentials
from sandbox.workspace.secrets import fingerprints
from sandbox.workspace.secrets.masking import Literals, MaskedStream, Masking, needles, needles_in_context
from sandbox.workspace.secrets.values import Values


def masking(secrets):
    return Masking(Literals(needles(secrets)))


SECRET = "s3cr3t/välue+9x"
MASKING = masking({SECRET: "TOKEN"})


def values_of(content):
    values = Values()
    values.add_file("/project/.env", content if isinstance(content, bytes) else content.encode())
    return values


def masking_of(content):
    values = values_of(content)
    return Masking(Literals(needles(values.strong) | needles_in_context(values.weak)))


@pytest.fixture(params=["in memory", "by fingerprint"])
def known(request, tmp_path_factory):
    def by_fingerprint(secrets):
        path = str(tmp_path_factory.mktemp("state") / "prints")
        fingerprints.save(path, needles(secrets))
        return Masking(fingerprints.Fingerprints(fingerprints.load(path)))

    return masking if request.param == "in memory" else by_fingerprint


def test_a_secret_is_masked_as_programs_print_it():
    for printed in (SECRET, quote(SECRET, safe=""), json.dumps(SECRET)[1:-1]):
        assert MASKING.text(f"<{printed}>") == "<[masked: TOKEN]>"
    for user in ("a:", "ab:", "abc:"):
        left, label, right = MASKING.text(base64.b64encode((user + SECRET).encode()).decode()).partition(
            "[masked: TOKEN]"
        )
        assert label and len(left + right) <= 9


def test_the_chunks_of_a_stream_make_no_difference(known):
    rng = random.Random(1)
    for _ in range(100):
        masking = known({"".join(rng.choices("ab", k=rng.randint(4, 7))): name for name in "XY"})
        data = "".join(rng.choices("abbac", k=60))
        stream, cuts = MaskedStream(masking), [0, *sorted(rng.sample(range(60), 20)), 60]
        pieces = [stream.feed(data[start:end].encode()) for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        shown = b"".join((*pieces, stream.feed(b"", last=True)))
        assert shown.decode() == masking.text(data)
        assert not any(masking.spans(part.partition(b"[")[0]) for part in shown.split(b"]"))


def test_secrets_that_overlap_are_masked_together():
    assert masking({"abcdef": "A", "defghi": "B"}).text("<abcdefghi>") == "<[masked: A]>"


def test_only_what_may_begin_a_secret_is_held_back():
    stream = MaskedStream(MASKING)
    assert [stream.feed(chunk) for chunk in (b"ready\n", b"a s3c", b"ond\n")] == [b"ready\n", b"a ", b"s3cond\n"]


def test_a_cut_through_a_secret_takes_all_of_it(known):
    raw = b"s3cr3t/value+9x-and-some-more"
    masking = known({raw.decode(): "TOKEN"})
    for at in range(1, len(raw)):
        cut = MaskedStream(masking).captured(Captured(b"a " + raw[:at], raw[at:] + b" b", 1000), last=True)
        assert cut == Captured(b"a ", b" b", 1000)


def test_an_excerpt_masks_a_secret_wherever_it_is_cut(known):
    masking, secret = known({SECRET: "TOKEN"}), SECRET.encode()
    data = b"<" * 200 + secret + b">" * 200
    for cut in range(201, 200 + len(secret)):
        assert masking.excerpt(data, 198, cut) == b"<<[masked: TOKEN]"
        assert masking.excerpt(data, cut, 202 + len(secret)) == b"[masked: TOKEN]>>"
        assert masking.excerpt(data, cut, cut + 1) == b"[masked: TOKEN]"
    assert masking.excerpt(data, 198, 200) == b"<<"
    assert masking.excerpt(data, 200 + len(secret), 10_000) == b">" * 200


def test_fingerprints_are_bounded_and_outlast_a_damaged_line(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "MAX_FINGERPRINTS", 2)
    path = tmp_path / "prints"
    path.write_text('["abc", 1\n7\n')
    for secret in (b"first-value", b"second-value", b"third-value", b"third-value"):
        fingerprints.save(str(path), {secret: b"[x]"})
    kept = Masking(fingerprints.Fingerprints(fingerprints.load(str(path))))
    assert kept.text("first-value second-value third-value") == "first-value [x] [x]"


def test_a_long_secret_is_masked_whole(known):
    secret = random.Random(2).randbytes(1000).hex()
    assert set(known({secret: "K"}).text(f"<{secret}>").split("[masked: K]")) == {"<", "", ">"}


@pytest.mark.parametrize(
    "line",
    [
        "DEBUG=1\nCACHE=true\nDB_HOST=localhost\nPORT=5432\nNODE_ENV=production\nDB_NAME=shop\nTTL=3600s",
        "APP_NAME=shop\nLOG_DIR=logs/app\nAPP_NAME=my-shop-backend\nCACHE_STORE=file\nQUEUE_CONNECTION=sync",
        "API=http://localhost:3000\nSITE=https://shop.example.com/v1\nLLM=gpt-4o\nMODEL=text-embedding-3-small",
        "AUTH_PROVIDER=google\nKEY_FILE=certs/dev.key\nSETTINGS=config.settings.local\nREGION=eu-central-1",
        "API_KEY=changeme\nTOKEN=your-token-here\nPASSWORD=${OTHER}\nAUTHOR=Somebody\nT=placeholder",
        *(
            "# The settings of the shop",
            "[main]",
            "GREETING=Hello there",
            "MAX_TOKENS=4096",
            "import os",
            "</div>",
            "return",
        ),
        *("token = request.headers.get('x')", "DB=postgres://postgres:postgres@db/shop", "UPLOADS=/var/uploads"),
    ],
)
def test_ordinary_values_are_left_alone(line):
    assert values_of(f"# first\n{line}\n") == Values()


@pytest.mark.parametrize(
    "content",
    [
        "KEY=hunter22\n",
        "export KEY='hunter22' # old\r\n",
        '\ufeffKEY = "hunter22"',
        "KEY=hunter22 # a comment",
        "KEY=hunter22".encode("utf-16"),
        b"# caf\xe9\nKEY=hunter22",
        "# OLD_KEY=hunter22",
        'KEY="first line\nhunter22\nlast"',
        'KEY="first\\nhunter22"',
        'CONFIG={"auth": {"token": "hunter22"}}',
        "URL=postgres://me:hunter22@localhost/db",
        "URL=postgres://me:hunter%322@localhost/db",
        "DSN=Server=db;Password=hunter22;",
        "hunter22\n",
        '{"a": [{"b": "hunter22"}]}',
        "users:\n  - token: hunter22\n",
        'keys = ["first-one", "hunter22"]',
        "[default]\naws_secret_access_key = hunter22",
        "//example.com/:_authToken=hunter22",
        "machine example.com login me password hunter22",
        "localhost:5432:*:me:hunter22",
        "https://me:hunter22@example.com",
        "<server><password>hunter22</password></server>",
        "-----BEGIN KEY-----\nhunter22\nc2Vjb25kIGxpbmU=\n-----END KEY-----\n",
    ],
)
def test_values_are_found_in_files_as_people_write_them(content):
    assert masking_of(content).text("a hunter22 b").startswith("a [masked: ")


def test_a_password_that_is_an_ordinary_word_is_masked_only_as_a_password():
    masking = masking_of("DB_PASSWORD=shop\nDB=postgres://me:store@db/app\n")
    assert masking.text("DB_PASSWORD=shop me:store@db") == "DB_PASSWORD=[masked: DB_PASSWORD] me:[masked: DB]@db"
    assert masking.text("from shop import store") == "from shop import store"


@pytest.mark.parametrize(
    "line",
    [
        *("AUTH_REDIRECT=/auth/login", "AUTH_SERVER=https://example.com", "NEXTAUTH=https://example.com/"),
        *("SSL_KEY=tests/certs/server.key", "PRIVATE_KEY=./certs/server", "APP_CREDENTIALS=credentials.json"),
        *("API_KEY_HEADER=X-API-Key", "OAUTH_GRANT=client_credentials", "KEYCLOAK_CLIENT_ID=web-client"),
        *("BUILD_TARGET=x86_64-unknown-linux-gnu", "DEFAULT_CHARSET=ISO-8859-1", "RUST_LOG=shop_api=debug"),
        *("EXPOSE=Content-Length", "FEATURES=static_folder"),
    ],
)
def test_a_setting_is_not_masked_in_the_code_that_uses_it(line):
    code = f'use("{line.partition("=")[2]}")'
    assert masking_of(line).text(code) == code


@pytest.mark.parametrize(
    "line",
    [
        *("PASSWORD=./open/sesame", "PASSWORD_SERVER=correct-horse", "API_KEY=correct-horse", "TOKEN_TARGET=hunter22"),
        *("API_KEY=/k3j4h5g6f7/x.key", "AUTH=https://example.com/hooks/opensesame"),
    ],
)
def test_a_secret_that_resembles_a_setting_is_masked(line):
    assert masking_of(line).text(line.partition("=")[2]).startswith("[masked: ")


def test_a_password_may_look_like_code():
    assert values_of("PASSWORD=my.pass(word)").strong == {"my.pass(word)": "PASSWORD"}


def test_a_variable_that_a_rule_gives_is_secret_unless_it_is_a_setting():
    values = Values()
    for name, value in {"A": "swordfish", "PIN": "4711", "CI": "true", "PGUSER": "reports", "N": "1"}.items():
        values.add_variable(name, value)
    assert values == Values({"swordfish": "A"}, {"4711": "PIN"})


def test_a_harmless_name_does_not_excuse_a_value_that_looks_like_a_secret():
    hook = "https://example.com/hooks/Zk3Jq8Lm2Xp9"
    text = f"APP_ENV=k3j4h5g6f7\nPASSWORD=!@#$%^&*\nHOOK_URL={hook}\nOTHER=marker-value-zebra\n"
    assert set(values_of(text).strong) == {"k3j4h5g6f7", "!@#$%^&*", hook, "marker-value-zebra"}


@pytest.mark.parametrize(
    ("config", "rest"),
    [
        ("url = https://me:{}@example.com/r.git", "url = https://example.com/r.git"),
        ("pushurl = https://{}@example.com/r.git", "pushurl = https://example.com/r.git"),
        ("url = https://{}:x-oauth-basic@example.com/", "url = https://example.com/"),
        ('[url "https://oauth2:{}@example.com/"]\n insteadOf = ex:', '[url "https://example.com/"]\n insteadOf = ex:'),
        ("[http]\n\textraheader = AUTHORIZATION: basic {}\n\ta = b", "[http]\n\t\n\ta = b"),
        ('[http] extraHeader = "Private-Token: {}"', "[http] "),
        ("[github]\ntoken = {}", "[github]\n"),
        ('helper = "!f() {{ echo password={}; }}; f"', 'helper = "!f() { echo password=; }; f"'),
    ],
)
def test_credentials_are_taken_out_of_gits_configuration(config, rest):
    token = "made-up-token-0123456789"
    kept, credentials = split_credentials(config.format(token).encode())
    assert kept.decode() == rest and token in credentials


def test_the_rest_of_gits_configuration_stays():
    config = b"""url = https://me@example.com:8443/a@b\nurl = ssh://git@example.com/r\nurl = git@example.com:r.git
    extraheader = X-Trace: 1\nhelper = "!echo password=$TOKEN"\naskpass = /usr/bin/ask\n[branch "token"]"""
    assert split_credentials(config) == (config, [])
