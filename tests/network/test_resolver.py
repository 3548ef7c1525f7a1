"""The stub resolver's messages and name table, and the parser of captured packets."""

import random
import socket
import struct

import pytest

from acp_server.hosts import Destination
from acp_server.sandbox.network.packets import Syn
from acp_server.sandbox.network.resolver import NameTable, build_response

TYPE_A, TYPE_PTR, TYPE_TXT, TYPE_AAAA = 1, 12, 16, 28


def encode_query(labels, record_type=TYPE_A, flags=0x0100):
    name = b"".join(bytes([len(label)]) + label for label in labels)
    return struct.pack("!6H", 7, flags, 1, 0, 0, 0) + name + struct.pack("!xHH", record_type, 1)


def mutate_bytes(generator, data):
    mutated = bytearray(data)
    for _ in range(generator.randrange(4)):
        mutated[generator.randrange(len(mutated))] = generator.randrange(256)
    return bytes(mutated[: generator.choice([len(mutated), generator.randrange(len(mutated))])])


@pytest.mark.parametrize(
    ("query", "expected_code", "expected_address"),
    [
        (encode_query([b"A", b"test"]), 0, "198.18.0.1"),
        (encode_query([b"a", b"test"], TYPE_AAAA), 0, None),
        (encode_query([b"a", b"test"], TYPE_TXT), 0, None),
        (encode_query([b"app", b"localhost"]), 0, "127.0.0.1"),
        (encode_query([b"app", b"localhost"], TYPE_AAAA), 0, "::1"),
        (encode_query(b"1.0.18.198.in-addr.arpa".split(b"."), TYPE_PTR), 3, None),
        *((encode_query([label]), 3, None) for label in (b"a.test", b"a:22", b"a\n", b"\xff", b"2130706433")),
        (encode_query([b"a", b"INVALID"]), 3, None),
        (encode_query([]), 3, None),
        (encode_query([b"a" * 64]), 1, None),
        (encode_query([b"a" * 63] * 4), 1, None),
        (encode_query([b"a"])[:-1], 1, None),
        (encode_query([b"a"], flags=0x2800), 4, None),
    ],
)
def test_response_code_and_address(query, expected_code, expected_address):
    response = build_response(query, NameTable())
    query_id, flags, _, answer_count = struct.unpack_from("!4H", response)
    assert (query_id, flags & 0x800F, answer_count) == (7, 0x8000 | expected_code, bool(expected_address))
    if expected_address:
        family = socket.AF_INET6 if ":" in expected_address else socket.AF_INET
        assert response[12:].startswith(query[12:])
        assert response.endswith(socket.inet_pton(family, expected_address))


def test_mutated_query_gets_a_bounded_response_or_none():
    generator, names = random.Random(1), NameTable(max_size=10)
    for _ in range(3000):
        query = mutate_bytes(generator, encode_query([b"a" * generator.randrange(1, 64), b"test"]))
        if (response := build_response(query, names)) is None:
            assert len(query) < 12 or query[2] & 0x80
        else:
            assert response[:2] == query[:2] and len(response) <= 512


def test_name_table_evicts_the_least_recently_used_name_and_does_not_reuse_its_address():
    names = NameTable(max_size=2)
    first, second = (Destination(names.assign_address(name), 22) for name in ("a.test", "b.test"))
    assert names.restore_name(first) == ("a.test", 22)
    assert names.assign_address("c.test") not in (first.host, second.host)
    assert names.restore_name(second) == second
    assert names.assign_address("a.test") == first.host


@pytest.mark.parametrize("address_size", [4, 16])
def test_syn_round_trips_with_a_valid_checksum_and_mutations_do_not_raise(address_size):
    generator = random.Random(address_size)
    for _ in range(500):
        addresses = generator.randbytes(address_size), generator.randbytes(address_size)
        syn = Syn(*addresses, generator.randbytes(12) + b"\x60\x02" + generator.randbytes(10))
        parsed = Syn.parse(syn.encode() + b"fast open data")
        assert (parsed.connection_id, len(parsed.header)) == (syn.connection_id, 24)
        covered = b"".join(addresses) + struct.pack("!HH", socket.IPPROTO_TCP, 24) + parsed.header
        assert sum(word for (word,) in struct.iter_unpack("!H", covered)) % 0xFFFF == 0
        assert Syn.parse(syn.encode_reset()) is None
        if mutated := Syn.parse(mutate_bytes(generator, syn.encode())):
            assert len(mutated.encode_reset()) in (40, 60)
