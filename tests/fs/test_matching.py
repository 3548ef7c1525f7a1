"""An edit requires exactly one match."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.fs import FsError
from acp_server.fs.matching import replace_once

AMBIGUOUS = "ambiguous_text_match"


@pytest.mark.parametrize(
    ("text", "old", "expected"),
    [
        ("end\nend\nend\n", "end\nend\n", AMBIGUOUS),
        ("end\r\nend\r\nend\r\n", "end\r\nend\r\n", AMBIGUOUS),
        ("aaa", "aa", AMBIGUOUS),
        ("a\nb a\r\nb", "a\nb", AMBIGUOUS),
        ("a\nb\r\nc a\r\nb\nc", "a\nb\nc", AMBIGUOUS),
        ("a\nb a\r\nb", "a\r\nb", "a\nb X\r\nY"),
        ("a\nb a\r\nc", "a\nc", "a\nb X\r\nY"),
        ("a\nb a\r\nc", "a\nb", "X\nY a\r\nc"),
        ("a\r\nb\r\n", "\nb", "aX\r\nY\r\n"),
        ("a\r\nb\r\n", "\nb\r\n", "aX\r\nY"),
        ("a\r\nb\r\n", "a", "X\r\nY\r\nb\r\n"),
        ("a\nb", "a\r\nb", "text_not_found"),
    ],
)
def test_edit_requires_exactly_one_match(workspace, root, get_outcome, text, old, expected):
    (root / "file").write_bytes(text.encode())
    result = get_outcome(workspace.edit, "file", old, "X\nY")
    after = (root / "file").read_bytes().decode()
    assert (result, after) in ((expected, text), ("ok", expected))


@settings(max_examples=500, derandomize=True, database=None)
@given(st.text("ab\r\n", max_size=12), st.text("ab\n", min_size=1, max_size=3))
def test_matches_agree_with_regular_expression(text, old):
    pattern = old.replace("\n", r"(?:\r\n|(?<!\r)\n)")
    spans = [match.span(1) for match in re.finditer(f"(?=({pattern}))", text)]
    try:
        result = replace_once(text, old, "X", "file")
    except FsError as error:
        assert (error.kind, min(len(spans), 2)) in (("text_not_found", 0), (AMBIGUOUS, 2))
    else:
        [(start, end)] = spans
        assert result == text[:start] + "X" + text[end:]


def test_multiple_edits_apply_in_order_and_atomically(workspace, root):
    (root / "file").write_bytes("a\r\nb\r\n".encode("utf-16"))
    with pytest.raises(FsError, match="edit 2 of 2"):
        workspace.edit_many("file", [("a", "c"), ("a", "d")])
    dry_run_result = workspace.edit_many("file", [("a", "c"), ("c\nb", "d\ne")], dry_run=True)
    assert (dry_run_result.before, dry_run_result.after, dry_run_result.written) == (
        "a\r\nb\r\n",
        "d\r\ne\r\n",
        None,
    )
    assert workspace.edit_many("file", [("a", "c"), ("c\nb", "d\ne")]).after == dry_run_result.after
    assert (root / "file").read_bytes() == dry_run_result.after.encode("utf-16")


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        ("x\n\tif a:  \n\t\tb\ny", "if a:\n\tb", "if a:\n\tc\n\nd", "x\n\tif a:\n\t\tc\n\n\td\ny"),
        (" a\r\n b\r\nc\r\n", "   a\n   b\n", "   c\n", " c\r\nc\r\n"),
        (" a\r\n b\r\n", "a\nb", "c\nd", " c\r\n d\r\n"),
        (" a\n b\n  a\n  b\n", "a\nb", "c", AMBIGUOUS),
        ("if a:\n  b\n", "if a:\nb", "c", "text_not_found"),
        ("a\nb\n", "  a\n  b", "c", "text_not_found"),
    ],
)
def test_any_indentation_matches_uniformly_shifted_lines(
    workspace, root, get_outcome, text, old, new, expected
):
    (root / "file").write_bytes(text.encode())
    assert get_outcome(workspace.edit_many, "file", [(old, new)]) == "text_not_found"
    result = get_outcome(workspace.edit_many, "file", [(old, new)], any_indentation=True)
    assert (result, (root / "file").read_bytes().decode()) in ((expected, text), ("ok", expected))
