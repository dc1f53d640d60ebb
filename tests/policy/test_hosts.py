import pytest

RULES = """
    allow:
      - host: "*.example.com"
        except: [admin.example.com]
      - host: Example.ORG:8443
      - host: "cdn-*.example.net"
      - host: bücher.example
      - host: 10.0.0.5:5000
      - host: "::1"
    ask:
      - host: up.example.com
    deny:
      - host: bad.example.com
      - host: "*:25"
"""


@pytest.mark.parametrize(
    ("host", "port", "action"),
    [
        ("a.example.com", 443, "allow"),
        ("A.b.EXAMPLE.com.", 80, "allow"),
        ("example.com", 443, "ask"),
        ("notexample.com", 443, "ask"),
        ("a.example.com.example.net", 443, "ask"),
        ("admin.example.com", 443, "ask"),
        ("up.example.com", 443, "ask"),
        ("BAD.example.com.", 443, "deny"),
        ("a.example.com", 25, "deny"),
        ("example.org", 8443, "allow"),
        ("example.org", 443, "ask"),
        ("cdn-7.example.net", 443, "allow"),
        ("xn--bcher-kva.example", 443, "allow"),
        ("[0:0:0:0:0:0:0:1]", 80, "allow"),
        ("::ffff:10.0.0.5", 5000, "allow"),
    ],
)
def test_host_rules_match_names_and_ports(project, host, port, action):
    assert project.use(RULES).policy.judge_host(host, port).action == action


def test_only_a_trusted_rule_without_a_wildcard_names_an_address(project):
    project.layer("workspace", "ask: [{host: 10.0.0.9}]")
    policy = project.use(RULES).policy
    assert policy.names_address("10.0.0.5")
    assert policy.names_address("10.0.0.5", 5000)
    assert policy.names_address("up.example.com")
    assert not policy.names_address("10.0.0.5", 22)
    assert not any(map(policy.names_address, ["a.example.com", "bad.example.com", "10.0.0.9"]))


def test_defaults_can_close_the_network_to_all_but_the_allowed(project):
    policy = project.use("{defaults: {host: deny}, allow: [{host: example.com}]}").policy
    assert [policy.judge_host(host, 443).action for host in ("example.com", "example.org")] == ["allow", "deny"]
