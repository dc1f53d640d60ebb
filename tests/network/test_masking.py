import base64
import json
import random
from urllib.parse import quote

import pytest

from sandbox.errors import ToolError
from sandbox.isolation.secrets.masking import MaskedStream, Masking
from sandbox.isolation.secrets.values import MOST_TEXT, MOST_VALUES, secrets_of
from sandbox.tools.runner import Captured

SECRET = "s3cr3t/välue+9x"
MASKING = Masking({SECRET: "TOKEN"})


@pytest.fixture
def masking_of(tmp_path):
    def make(content, name=".env"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Masking(secrets_of({}, [str(tmp_path / name)]))

    return make


def test_a_secret_is_masked_as_programs_print_it():
    for printed in (SECRET, quote(SECRET, safe=""), json.dumps(SECRET)[1:-1]):
        assert MASKING.text(f"<{printed}>") == "<[masked: TOKEN]>"
    for user in ("a:", "ab:", "abc:"):
        left, label, right = MASKING.text(base64.b64encode((user + SECRET).encode()).decode()).partition(
            "[masked: TOKEN]"
        )
        assert label and len(left + right) <= 9


def test_the_chunks_of_a_stream_make_no_difference():
    rng = random.Random(1)
    for _ in range(500):
        masking = Masking({"".join(rng.choices("ab", k=rng.randint(4, 7))): name for name in "XY"})
        data = "".join(rng.choices("abbac", k=60))
        stream, cuts = MaskedStream(masking), [0, *sorted(rng.sample(range(60), 20)), 60]
        pieces = [stream.feed(data[start:end].encode()) for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        shown = b"".join((*pieces, stream.feed(b"", last=True)))
        assert shown.decode() == masking.text(data)
        assert not any(masking.spans(part.partition(b"[")[0]) for part in shown.split(b"]"))


def test_secrets_that_overlap_are_masked_together():
    assert Masking({"abcdef": "A", "defghi": "B"}).text("<abcdefghi>") == "<[masked: A]>"


def test_only_what_may_begin_a_secret_is_held_back():
    stream = MaskedStream(MASKING)
    assert [stream.feed(chunk) for chunk in (b"ready\n", b"a s3c", b"ond\n")] == [b"ready\n", b"a ", b"s3cond\n"]


def test_a_cut_through_a_secret_leaves_two_bytes_of_it_at_most():
    raw = SECRET.encode()
    for at in range(3, len(raw) - 2):
        cut = MaskedStream(MASKING).captured(Captured(b"<" + raw[:at], raw[at:] + b">", 1000), last=True)
        assert (cut.head, cut.tail) == (b"<[masked: TOKEN]", b"[masked: TOKEN]>")
        assert cut.size - len(cut.head) - len(cut.tail) == 1000 - len(raw) - 2


def test_a_long_secret_is_masked_whole():
    secret = random.Random(2).randbytes(1000).hex()
    assert set(Masking({secret: "K"}).text(f"<{secret}>").split("[masked: K]")) == {"<", "", ">"}


def test_trivia_is_left_alone(masking_of):
    text = "DEBUG=1\nCACHE=true\nDB_HOST=localhost\nPORT=5432\nNODE_ENV=production\nDB_NAME=shop\nTTL=3600s\nEMPTY=\n"
    assert not masking_of("# The settings of the shop\n[main]\nAPI=http://localhost:3000\n" + text)
    assert not secrets_of({"CI": "true", "N": "1", "PGHOST": "localhost"}, [])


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
def test_values_are_found_in_files_as_people_write_them(masking_of, content):
    assert masking_of(content).text("a hunter22 b").startswith("a [masked: ")


def test_a_short_password_is_masked_but_not_the_name_beside_it(masking_of):
    assert masking_of("DB_PASSWORD=4711\n").text("DB_PASSWORD=4711") == "DB_PASSWORD=[masked: DB_PASSWORD]"


def test_a_harmless_name_does_not_excuse_a_value_that_looks_like_a_secret():
    assert set(secrets_of({"APP_ENV": "k3j4h5g6f7", "PASSWORD": "!@#$%^&*"}, [])) == {"k3j4h5g6f7", "!@#$%^&*"}


def test_a_revealed_folder_counts_with_its_text_files(tmp_path):
    (tmp_path / "keys/deep").mkdir(parents=True)
    (tmp_path / "keys/deep/token").write_text("hunter22")
    (tmp_path / "keys/store.db").write_bytes(bytes(MOST_TEXT + 1))
    assert secrets_of({}, [str(tmp_path / "keys"), str(tmp_path / "missing")]) == {"hunter22": "token"}


def test_more_than_can_be_masked_is_refused(masking_of):
    for content in ("x" * (MOST_TEXT + 1), "".join(f"K=value-{n}\n" for n in range(MOST_VALUES + 1))):
        with pytest.raises(ToolError, match="too much to mask"):
            masking_of(content)
