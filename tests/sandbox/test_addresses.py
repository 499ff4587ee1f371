import pytest

from kajitori.core.errors import UsageError
from kajitori.sandbox.fetch import Allowance, is_local_name, is_odd_number, why_private

KINDS = {
    "loopback": "127.0.0.1 127.255.255.254 ::1 64:ff9b::7f00:1",
    "private": "10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 fd00::1 fec0::1 64:ff9b::a00:1",
    "link-local": "169.254.1.1 fe80::1 fe80::1%eth0",
    "carrier-grade": "100.64.0.0 100.127.255.255",
    "multicast": "224.0.0.1 ff02::1",
    "unspecified": "0.0.0.0 0.1.2.3 ::",
    "IPv6 form": "::ffff:127.0.0.1 ::ffff:8.8.8.8 ::10.0.0.1 2002:a00:1:: 64:ff9b:1::1 2001::1",
    "reserved": "255.255.255.255 198.18.0.1 192.0.0.1 2001:db8::1 100::1 ::ffff:0:a00:1",
    "not an ordinary": "127.1 0177.0.0.1 example.com",
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_not_public_is_named(kind):
    for address in KINDS[kind].split():
        assert kind in why_private(address), address


def test_public_addresses_pass_up_to_the_edge_of_each_range():
    for address in (
        "8.8.8.8",
        "172.15.255.255",
        "172.32.0.0",
        "100.128.0.0",
        "2606:4700::1",
        "64:ff9b::808:808",
    ):
        assert why_private(address) is None, address


def test_odd_spellings_of_numbers_are_told_from_names():
    assert all(
        map(is_odd_number, ["2130706433", "0x7F000001", "127.1", "0177.0.0.1", "1.0x1", "127.0.0.1.", "0"])
    )
    assert not any(map(is_odd_number, ["127.0.0.1", "::1", "163.com", "0x.org", "web1", "cafe.de"]))


def test_names_of_a_local_network_are_known():
    assert all(map(is_local_name, ["wiki", "wiki.", "db.corp.INTERNAL", "printer.local", "a.localhost"]))
    assert not any(map(is_local_name, ["example.com", "internal.example.com"]))


def test_an_allowance_covers_what_it_names_and_no_more():
    allowed = Allowance(["Wiki.Corp", "localhost:8000", "10.1.0.0/16", "[::1]:81", "fd00::/8", "社内.test"])
    japanese = "社内.test".encode("idna").decode()
    for place in (
        ("wiki.corp.", 1),
        ("localhost", 8000),
        ("10.1.2.3", 1),
        ("::1", 81),
        ("fd00::5", 1),
        (japanese, 1),
    ):
        assert allowed.covers(*place), place
    for place in (
        ("a.wiki.corp", 80),
        ("localhost", 8001),
        ("10.2.0.1", 80),
        ("::1", 80),
        ("127.0.0.1", 8000),
    ):
        assert not allowed.covers(*place), place


@pytest.mark.parametrize("entry", ["", "*", "http://wiki", "wiki:0", "wiki:99999", "10.0.0.0/99", "127.1"])
def test_a_bad_entry_is_refused_with_examples(entry):
    with pytest.raises(UsageError, match=r"10\.0\.0\.0/8"):
        Allowance([entry])
