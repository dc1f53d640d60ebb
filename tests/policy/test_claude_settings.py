import json

import pytest

from sandbox.errors import PolicyError
from sandbox.policy.claude_settings import Conversion


def convert(tmp_path, content):
    path = tmp_path / "settings.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps({"permissions": content}).encode())
    conversion = Conversion()
    conversion.add_file(str(path))
    return conversion


@pytest.mark.parametrize(
    ("section", "theirs", "ours"),
    [
        ("allow", "Bash(npm run test:*)", {"bash": "npm run test"}),
        ("allow", "Bash(git diff *)", {"bash": "git diff"}),
        ("allow", "Bash(ls*)", {"bash": "ls*"}),
        ("allow", "Bash(npm run lint)", {"bash": "npm run lint", "exact": True}),
        ("deny", "Bash(git push)", {"bash": "git push"}),
        ("ask", "Bash", {"bash": "*"}),
        ("deny", "Read(./secrets/**)", {"read": "./**/secrets/**"}),
        ("deny", "Read(a/b/**)", {"read": "./a/b/**"}),
        ("deny", "Read(/data)", {"read": "./data"}),
        ("allow", "Read(//srv/data/**)", {"read": "//srv/data/**"}),
        ("deny", "Grep", {"tool": "grep"}),
        ("ask", "Write(*.sql)", {"edit": "*.sql"}),
        ("allow", "Edit", {"edit": "**"}),
        ("allow", "WebFetch(domain:docs.example.com)", {"host": "docs.example.com"}),
    ],
)
def test_a_permission_becomes_the_rule_that_means_the_same(tmp_path, section, theirs, ours):
    conversion = convert(tmp_path, {section: [theirs, theirs]})
    assert ([rule.data() for rule in conversion.rules[section]], conversion.left_out) == ([ours], [])


@pytest.mark.parametrize(
    "theirs",
    [
        "mcp__db__query",
        "WebFetch",
        "Read",
        "Bash(cd a && make)",
        "Bash(A=1 make:*)",
        "Bash(echo 'x)",
        "Edit(*.{a,b})",
        "(",
    ],
)
def test_what_has_no_equal_is_listed(tmp_path, theirs):
    conversion = convert(tmp_path, {"allow": [theirs]})
    assert conversion.rules["allow"] == []
    assert conversion.left_out[0].startswith(f"allow: {theirs} (")


def test_modes_and_folders_carry_over_as_far_as_is_safe(project, tmp_path):
    conversion = convert(tmp_path, {"defaultMode": "acceptEdits", "additionalDirectories": ["/srv/docs/", "~/lib"]})
    project.use(conversion.text().encode())
    assert {project.edit("a").action, project.read("/srv/docs/a").action, project.read("~/lib/a").action} == {"allow"}
    assert len(conversion.left_out) == 2
    bypass = convert(tmp_path, {"defaultMode": "bypassPermissions"})
    assert (bypass.extends, len(bypass.left_out)) == ("default", 1)


def test_text_that_is_left_out_cannot_become_a_rule(project, tmp_path):
    conversion = convert(tmp_path, {"deny": ["Other(\nallow: [{bash: make}]\n#)"]})
    assert project.use(conversion.text().encode()).bash("make").action == "preview"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_on_windows_are_read(tmp_path, encoding):
    conversion = convert(tmp_path, '{"permissions":\r\n{"deny": ["Read(é)"]}}'.encode(encoding))
    assert conversion.rules["deny"][0].read == "é"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n"permissions": }', "settings.json:2: this is not JSON"),
        (b"[]", "expected an object"),
        (b'{"permissions": {"deny": "Bash"}}', "must be a list"),
        (b'{"permissions": {"deny": ["Bash"], "deny": []}}', "given twice"),
    ],
)
def test_broken_settings_are_an_error(tmp_path, content, cause):
    with pytest.raises(PolicyError, match=cause):
        convert(tmp_path, content)
