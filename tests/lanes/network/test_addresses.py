"""The address guard and its neighbours, as pure functions. Nothing here connects anywhere."""

from ipaddress import ip_address

import pytest

from sandbox.lanes.network.addresses import AddressScope, Target, name_opens, scope_of
from sandbox.lanes.network.clients import ssh_names
from sandbox.lanes.network.proxy import Upstream, is_exempt

SCOPES = {
    "public": "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::808:808 2002:808:808::1",
    "loopback": "127.0.0.1 127.255.0.9 0.0.0.0 :: ::1 ::ffff:127.0.0.1 ::ffff:0:7f00:1 ::127.0.0.1 64:ff9b::7f00:1 "
    "2002:7f00:1::",
    "link-local": "169.254.0.1 169.254.169.254 fe80::1 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe 2002:a9fe:a9fe:: "
    "fd00:ec2::254 168.63.129.16 100.100.100.200",
    "private": "10.0.0.1 172.16.0.1 192.168.1.1 100.64.0.1 198.18.0.1 0.1.2.3 224.0.0.1 240.0.0.1 255.255.255.255 "
    "fc00::1 fec0::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 64:ff9b:1::808:808 2002:c0a8:101:: 2001::1 2001:db8::1",
}


@pytest.mark.parametrize("scope", SCOPES)
def test_an_address_has_the_scope_of_the_one_that_it_carries(scope):
    assert {text: scope_of(ip_address(text)) for text in SCOPES[scope].split()} == dict.fromkeys(
        SCOPES[scope].split(), scope
    )


@pytest.mark.parametrize(
    "host",
    ["2130706433", "0x7f000001", "0177.0.0.1", "127.1", "0X7F.1", "127.0.0.1.", "[::ffff:7f00:1]", "127.000.0.01"],
)
def test_a_number_is_judged_as_its_address_however_it_is_written(host):
    assert Target.parse(f"{host}:80") == ("127.0.0.1", 80)


def test_a_name_has_one_spelling():
    assert Target.parse("Example.COM.", 80) == ("example.com", 80)
    assert str(Target.parse("[2001:DB8:0::1]:443")) == "[2001:db8::1]:443"


@pytest.mark.parametrize(
    "text",
    [
        *("", "example.com", "example.com:0", "example.com:65536", "a b:80", "a..b:80", ".:80", "user@example.com:80"),
        *("1.2.3.4.5:80", "256.1.1.1:80", "09.1.1.1:80", "4294967296:80", "[fe80::1%eth0]:80", "[1.2.3.4]:80"),
        *("*.example.com:80", "example.com\n:80", "exämple.com:80", "a" * 64 + ".com:80"),
    ],
)
def test_what_is_no_host_and_port_is_refused(text):
    with pytest.raises(ValueError, match="not a host"):
        Target.parse(text)


def test_a_rule_for_a_name_opens_a_private_network_but_not_this_machine():
    assert [scope for scope in AddressScope if name_opens(Target("git.example.com", 443), scope)] == ["private"]
    assert name_opens(Target("localhost", 80), AddressScope.LOOPBACK)


@pytest.mark.parametrize(
    ("no_proxy", "target", "exempt"),
    [
        ("*", "example.com:443", True),
        ("a.test, .Example.com", "git.example.com:443", True),
        ("*.example.com", "git.example.com:443", True),
        ("example.com", "badexample.com:443", False),
        ("example.com:8443", "example.com:443", False),
        ("example.com:8443", "example.com:8443", True),
        ("10.0.0.0/8,<local>", "10.1.2.3:80", True),
        ("10.0.0.0/8", "11.1.2.3:80", False),
        ("fd00::1", "[fd00::1]:80", True),
        ("", "example.com:80", False),
    ],
)
def test_no_proxy_is_read_as_people_write_it(no_proxy, target, exempt):
    assert is_exempt(Target.parse(target), no_proxy) is exempt


def test_the_users_proxy_is_chosen_by_the_kind_of_request():
    target, environ = Target("example.com", 443), {"HTTPS_PROXY": "https://a.test", "all_proxy": "b.test:3128"}
    assert Upstream.choose(environ, target, tunnel=True) == Upstream("a.test", 443, tls=True)
    assert Upstream.choose(environ, target, tunnel=False) == Upstream("b.test", 3128)
    assert Upstream.choose({"https_proxy": ""}, target, tunnel=True) is None


@pytest.mark.parametrize("url", ["socks5://me:hunter22@a.test:1080", "http://me:hunter22@a.test:port"])
def test_a_proxy_that_cannot_be_used_is_not_gone_round(url):
    with pytest.raises(OSError, match="https_proxy") as error:
        Upstream.choose({"https_proxy": url}, Target("example.com", 443), tunnel=True)
    assert "hunter22" not in str(error.value)


def test_only_names_ports_and_users_come_from_the_users_ssh_settings():
    config = (
        "Host work\n HostName=git.example.com\n SetEnv A=b\n ProxyCommand x\nMatch exec y\n User z\nHost *\n\tPort 2"
    )
    assert ssh_names(config) == "Host work\nHostName git.example.com\nHost *\nPort 2\n"
