"""Generates text and JSON from fuzzer bytes, structured enough to pass a parser's initial validation."""

_NUMBERS = [0, 1, 2, -1, 1.0, 1.5, 2000, 2**31, 2**63 - 1, 2**63, 2**70, 1e300]
_EDGE_CASE_TEXT = ["", "\0", "\n", "é", "\ufeff", "\ud83d", "\udcff", "\U0001f600"]


def pick_one(provider, choices):
    return choices[provider.ConsumeIntInRange(0, len(choices) - 1)]


def generate_list(provider, max_count, generate_item):
    return [generate_item() for _ in range(provider.ConsumeIntInRange(0, max_count))]


def generate_text(provider, words, max_count=12):
    """Concatenate up to `max_count` of `words`. One byte in eight yields an ASCII character instead."""
    return "".join(
        words[byte % len(words)] if byte < 224 else chr(provider.ConsumeIntInRange(1, 127))
        for byte in provider.ConsumeBytes(provider.ConsumeIntInRange(0, max_count))
    )


def generate_json(provider, words, depth=3):
    """Return an arbitrary JSON value whose keys and strings are mostly from `words`."""
    match provider.ConsumeIntInRange(0, 6 if depth else 4):
        case 0 | 1:
            return pick_one(provider, words)
        case 2:
            return generate_text(provider, [*words, *_EDGE_CASE_TEXT], 3)
        case 3:
            return pick_one(provider, _NUMBERS)
        case 4:
            return pick_one(provider, [True, False, None])
        case 5:
            return generate_list(provider, 3, lambda: generate_json(provider, words, depth - 1))
    return generate_object(provider, words, words, depth - 1)


def generate_object(provider, keys, words, depth=2):
    return dict(
        generate_list(provider, 3, lambda: (pick_one(provider, keys), generate_json(provider, words, depth)))
    )


def mutate_bytes(provider, data):
    """Return `data` with up to two short byte ranges replaced."""
    for _ in range(provider.ConsumeIntInRange(0, 2)):
        start = provider.ConsumeIntInRange(0, len(data))
        end = start + provider.ConsumeIntInRange(0, 3)
        data = data[:start] + provider.ConsumeBytes(provider.ConsumeIntInRange(0, 3)) + data[end:]
    return data
