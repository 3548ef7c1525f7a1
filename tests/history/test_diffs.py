import pytest
from hypothesis import given
from hypothesis import strategies as st

from acp_server.fs.diffs import compute_edits, merge_texts

LINES = st.lists(st.integers(0, 12).map(lambda number: b"%d\n" % number), max_size=30)


@given(LINES, LINES)
def test_edits_transform_before_into_after(before, after):
    result = list(before)
    for edit in reversed(compute_edits(before, after)):
        result[edit.start : edit.end] = after[edit.new_start : edit.new_end]
    assert result == after


@given(LINES.map(b"".join), LINES.map(b"".join))
def test_one_sided_or_identical_changes_merge(base, after):
    assert (
        merge_texts(base, base, after)
        == merge_texts(base, after, base)
        == merge_texts(base, after, after)
        == after
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "merged"),
    [
        ("A b c d", "a b c D", "A b c D"),
        ("x a b c d", "a b d", "x a b d"),
        ("A b c d", "a B c d", None),  # adjacent changes, which also conflict in git
        ("a x b c d", "a y b c d", None),
        ("a d", "a B c d", None),
        ("A b c d", "a b c \0", None),
    ],
)
def test_merge(ours, theirs, merged):
    def encode_lines(text):
        return text and text.replace(" ", "\n").encode() + b"\n"

    assert merge_texts(encode_lines("a b c d"), encode_lines(ours), encode_lines(theirs)) == encode_lines(
        merged
    )


def test_edits_in_long_file_stay_separate():
    before = [b"%d\n" % number for number in range(50_000)]
    after = [b"changed\n" if number % 100 == 0 else line for number, line in enumerate(before)]
    assert [edit.start for edit in compute_edits(before, after)] == list(range(0, 50_000, 100))
