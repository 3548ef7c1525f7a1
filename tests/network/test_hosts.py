"""Host pattern parsing and matching, and the classification of private addresses."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acp_server.hosts import Destination, HostError, HostPattern
from acp_server.sandbox.network.addresses import get_address_scope


@pytest.mark.parametrize(
    ("pattern", "matched", "not_matched"),
    [
        ("example.com", "example.com:80 EXAMPLE.com.:443", "example.com:22 a.example.com:80 example.co:80"),
        ("example.com:22", "example.com:22", "example.com:443"),
        ("*.example.com", "a.example.com:443 a.b.example.com:80", "example.com:443 notexample.com:443"),
        ("*.example.com:8080", "a.example.com:8080", "a.example.com:80 a.example.com.test:8080"),
        ("127.0.0.1:5", "127.1:5 0x7f.0.0.1:5 2130706433:5 0177.0.0.1:5 [::ffff:7f00:1]:5", "127.0.0.2:5"),
        ("2001:db8::1", "[2001:DB8:0::1]:443", "[2001:db8::1]:1 [2001:db8::2]:443"),
        ("[::1]:5432", "[0::1]:5432", "[::1]:443"),
        ("faß.example", "xn--fa-hia.example:443", "fass.example:443"),
    ],
)
def test_pattern_matches_only_its_destinations(pattern, matched, not_matched):
    matches = HostPattern.parse(pattern).matches
    assert all(matches(Destination.parse(text)) for text in matched.split())
    assert not any(matches(Destination.parse(text)) for text in not_matched.split())


@pytest.mark.parametrize(
    "text",
    [
        *("", "*", "*.", "a*.b", "*.*.b", "*.1.2.3.4", "a..b", ".a", "-a", "a b", "a\n", "a\x1b[2J", "`a`"),
        *(
            "a:",
            "5432",
            "a:0",
            "a:65536",
            "a:８０",
            "https://a",
            "a/b",
            "me@a",
            "1.2.3.256",
            "a.1",
            "1.2.3.4 x",
            "a%2eb",
        ),
        *("[::1", "[a]", "[fe80::1%eth0]", "a" * 64, "a." * 130, "a\u202eb", "\udcff"),
    ],
)
def test_invalid_host_raises_printable_ascii_error(text):
    with pytest.raises(HostError, match="is not a host") as error_info:
        HostPattern.parse(text)
    assert str(error_info.value).isascii() and str(error_info.value).isprintable()


def test_homoglyphs_are_displayed_as_punycode():
    assert str(HostPattern.parse("ex\N{CYRILLIC SMALL LETTER A}mple.com")) == "xn--exmple-4nf.com"


@pytest.mark.parametrize(
    ("url", "pattern"),
    [
        ("https://me:key@Models.example/v1?x=a:1", "models.example:443"),
        ("http://localhost:11434", "localhost:11434"),
        ("http://[::1]/v1", "[::1]:80"),
        ("0.0.0.0:11434", "0.0.0.0:11434"),
    ],
)
def test_base_url_yields_one_host_and_port(url, pattern):
    assert str(HostPattern.from_url(url)) == pattern


@given(st.lists(st.sampled_from([*"a.:[]*-_0x1f%é\n ", "::", "127", ":80", "*."]), max_size=8).map("".join))
def test_canonical_form_is_ascii_and_round_trips(text):
    try:
        pattern = HostPattern.parse(text)
    except HostError:
        return
    assert re.fullmatch(r"[a-z0-9_.:*\[\]-]+", str(pattern))
    assert HostPattern.parse(str(pattern)) == pattern


@pytest.mark.parametrize(
    ("scope", "addresses"),
    [
        ("this machine", "127.0.0.1 127.255.0.9 0.0.0.0 ::1 ::"),
        ("the local link", "169.254.0.1 fe80::1"),
        ("a private network", "10.0.0.1 172.31.0.1 192.168.1.1 100.64.0.1 224.0.0.1 fd00::1 ff02::1"),
        ("a private network", "192.0.0.8 198.19.0.1 240.0.0.1 100::1 2001:2::1 5f00::1"),
        ("None", "203.0.113.7 172.32.0.1 100.128.0.1 2001:db8::1 64:ff9b::cb00:7107"),
    ],
)
def test_address_scope_of_private_ranges(scope, addresses):
    for address in addresses.split():
        assert str(get_address_scope(ip_address(address))).startswith(scope), address


@given(st.sampled_from([10, 127, 203]), st.integers(0, 2**24 - 1))
def test_ipv4_embedded_in_ipv6_has_same_scope(first_octet, low_bits):
    address = IPv4Address(first_octet << 24 | low_bits)
    ipv6_addresses = [
        IPv6Address(f"{prefix}{address}") for prefix in ("::", "::ffff:", "::ffff:0:", "64:ff9b::")
    ]
    ipv6_addresses.append(IPv6Address(0x2002 << 112 | int(address) << 80))
    ipv6_addresses.append(IPv6Address(0x20010000_CB007107 << 64 | int(address) ^ 0xFFFFFFFF))  # Teredo
    assert {get_address_scope(ipv6_address) for ipv6_address in ipv6_addresses} == {
        get_address_scope(address)
    }
