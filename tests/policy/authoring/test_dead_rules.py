import pytest

from sandbox.policy.authoring.dead_rules import dead_rules


def found(project, text):
    return [finding.problem for finding in dead_rules(project.use(text).policy.book, ["bash", "read_file"])]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("deny: [{bash: curl * | sh}]", "without `|`"),
        ("allow: [{bash: cd web && npm test}]", "without `&&`"),
        ("allow: [{bash: CI=1 npm test}]", "variables"),
        ("allow: [{bash: Bash(npm test)}]", "sandbox policy import"),
        ("allow: [{bash: 'git:*'}]", "Write `git`"),
        ("deny: [{bash: 'git push:*'}]", "Write `git push`"),
        ("allow: [{bash: for}]", "grammar"),
        ("allow: [{bash: sudo apt-get}]", "the deny rule `bash: sudo`"),
        ("{allow: [{bash: git push -f origin}], ask: [{bash: git push --force}]}", "the ask rule"),
        ("{ask: [{bash: npm run *}], deny: [{bash: npm}]}", "the deny rule"),
        ("allow: [{bash: git push, except: [git]}]", "`except` spares all"),
        ("deny: [{read: a, except: [a]}]", "`except` spares all"),
        ("{allow: [{edit: db/old/*.sql}], deny: [{edit: db/**}]}", "the deny rule `edit: db/**`"),
        ("allow: [{edit: .vscode/settings.json}]", "the ask rule `edit: .vscode`"),
        ("allow: [{read: .env}]", "`exempt`"),
        ("allow: [{read: ~/.ssh/config}]", "the deny rule"),
        ("allow: [{edit: ~/notes/**}]", "outside the workspace"),
        ("{allow: [{host: '*.a.example.com'}], deny: [{host: '*.example.com'}]}", "the deny rule"),
        ("{allow: [{tool: get_time}], ask: [{tool: get_*}]}", "the ask rule"),
        ("{allow: [{tool: get_time}], deny: [{tool: get_time}]}", "the deny rule"),
        ("{ask: [{edit: '*.sql'}], deny: [{edit: '*.sql'}]}", "the deny rule"),
        ("deny: [{tool: Read}]", "called `read_file`"),
    ],
)
def test_a_rule_that_can_never_match_is_reported_with_why(project, text, why):
    (problem,) = found(project, text)
    assert why in problem


@pytest.mark.parametrize(
    "text",
    [
        "{allow: [{bash: git}], deny: [{bash: git push}]}",
        "{allow: [{bash: git p*}], deny: [{bash: git push}]}",
        "{allow: [{bash: git push fork}], deny: [{bash: git push, except: [git push fork]}]}",
        "allow: [{bash: \"grep 'a|b'\"}, {bash: 'npm run test:*'}, {bash: '*'}, {bash: rm -r}]",
        "{allow: [{edit: '**'}, {edit: db/**}], deny: [{edit: db/*.sql}]}",
        "{allow: [{host: '*.example.com'}], deny: [{host: a.example.com}, {host: '*:25'}]}",
        "deny: [{tool: get_weather}, {tool: read_file}, {read: .env}]",
    ],
)
def test_a_rule_that_can_match_is_not(project, text):
    assert found(project, text) == []
