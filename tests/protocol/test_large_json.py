"""The parser for large messages agrees with the standard one. Small limits make every message large."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.protocol import large_json
from acp_server.protocol.large_json import ParseLimitError, RawJson, encode_incrementally, parse_large

texts = st.text('a"\\,:[]{}\n\0éNI😀\udc80', max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=8,
)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(large_json, "_CHUNK_BYTES", 3)
    monkeypatch.setattr(large_json, "_MIN_RAW_VALUES", 1)
    monkeypatch.setattr(large_json, "MAX_VALUES", 200)


def encode(value, ensure_ascii=True):
    return json.dumps(value, ensure_ascii=ensure_ascii).encode(errors="backslashreplace")


def embed_in_dense_message(data):
    return b'{"params":{"rawOutput":[%b%b]}}' % (b"0," * 200, data)


@given(values, st.booleans(), st.booleans())
def test_valid_json_round_trips(value, ensure_ascii, is_dense):
    data = encode(value, ensure_ascii)
    data = embed_in_dense_message(data) if is_dense else data
    parsed = parse_large(data)
    assert type(parsed["params"]["rawOutput"]) is RawJson if is_dense else parsed == value
    assert json.loads(encode_incrementally(parsed)) == json.loads(data)


@settings(max_examples=300)
@given(
    values,
    st.integers(0, 99),
    st.sampled_from([b"", *map(bytes, zip(b'"\\,:[]{}0 \xff\x01-'))]),
    st.booleans(),
)
def test_mutated_json_is_valid_exactly_if_the_standard_parser_accepts_it(value, index, replacement, is_dense):
    data = bytearray(encode(value, ensure_ascii=False))
    index %= len(data)
    data[index : index + 1] = replacement
    data = embed_in_dense_message(data) if is_dense else bytes(data)
    try:
        expected = json.loads(data.decode())
    except ValueError:
        with pytest.raises(ValueError):
            parse_large(data)
    else:
        assert json.loads(encode_incrementally(parse_large(data))) == expected


@pytest.mark.parametrize("data", [b"[NaN]", b"[-Infinity]", b"[,1]", b"[1,,2]", b'{"a","b":1}', b"[}"])
def test_invalid_json_is_rejected(data):
    for message in (data, embed_in_dense_message(data)):
        with pytest.raises(ValueError):
            parse_large(message)


@pytest.mark.parametrize("unit", ["😀", "é\n", '\\"'])
@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_long_strings_are_split_between_characters(unit, ensure_ascii):
    text = "x" + unit * 100_000
    assert parse_large(encode(text, ensure_ascii)) == text


@pytest.mark.parametrize("key", [b"additionalDirectories", rb"\u0061dditionalDirectories"])
def test_inspected_containers_are_never_left_unparsed(key):
    template = b'{"params":{"%b":[%b"/"]}}'
    assert parse_large(template % (key, b'"a",')) == {"params": {"additionalDirectories": ["a", "/"]}}
    with pytest.raises(ParseLimitError):
        parse_large(template % (key, b'"a",' * 200))


def test_envelopes_ignore_nested_members():
    data = b'[{"params":{"id":1,"a":[NaN,{"id":2}]},"id":"x","method":"m"},{},{"result":[],"id":4}]'
    expected = [{"params": None, "id": "x", "method": "m"}, {"result": None, "id": 4}]
    assert list(large_json.iter_envelopes(data)) == expected


@pytest.mark.parametrize("is_dense", [False, True])
def test_only_json_white_space_may_precede_a_colon(is_dense):
    def parse(space):
        data = b'{"key"%b:1}' % space
        return parse_large(embed_in_dense_message(data) if is_dense else data)

    assert parse(b" \t\r\n")
    for space in (b"\f", b"\v"):
        with pytest.raises(ValueError):
            parse(space)
