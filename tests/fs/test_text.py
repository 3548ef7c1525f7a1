"""Codecs, BOMs and line endings: pages concatenate to the file, and content round-trips."""

import hashlib
import re
from typing import NamedTuple

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from acp_server.fs import MAX_READ_BYTES, FsError, Workspace
from acp_server.fs.text import detect_line_ending, with_crlf

BOM = "\ufeff"
# Other programs treat the first five as line breaks. The next four contain byte 0x0A in UTF-16 and UTF-32.
UNICODE = "\x0b\x0c\x1c\x85\u2028\u010a\u0a00\u0100\u0a0aé中😀\ufffd" + BOM


class EncodingCase(NamedTuple):
    codec: str
    characters: str
    bom: bool = False

    def encode_text(self, text):
        return (BOM * self.bom + text).encode(self.codec)

    def create_workspace(self, root, **kwargs):
        is_legacy = not self.codec.startswith("utf")
        return Workspace(root, trusted=True, encoding=self.codec if is_legacy else None, **kwargs)

    def draw_text(self, data):
        endings = data.draw(st.sampled_from([["\n"], ["\r\n"], ["\n", "\r\n", "\r"]]))
        chunks = st.sampled_from([*self.characters, "a", "b", *endings * 3])
        text = "".join(data.draw(st.lists(chunks, max_size=25)))
        if not self.codec.startswith("utf"):
            return text + self.characters[0] + "."  # ensures that it is not valid UTF-8
        return text if self.bom else text.lstrip(BOM)


ENCODING_CASES = [
    EncodingCase("utf-8", UNICODE),
    *(
        EncodingCase(codec, UNICODE, True)
        for codec in ("utf-8", "utf-16le", "utf-16be", "utf-32le", "utf-32be")
    ),
    EncodingCase("cp1252", "é€ÿ"),
    EncodingCase("shift_jis", "表ソｱ"),
    EncodingCase("gb18030", "中é😀" + BOM),
]
parametrize_encodings = pytest.mark.parametrize(
    "case", ENCODING_CASES, ids=lambda case: case.codec + "-bom" * case.bom
)


def split_lines(text):
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def read_pages(workspace, path, line=None, **window):
    pages = [workspace.read_text(path, line=line, **window)]
    while pages[-1].has_more:
        pages.append(workspace.read_text(path, cursor=pages[-1].next_cursor, **window))
    return [page.content for page in pages]


@parametrize_encodings
@settings(max_examples=30)
@given(data=st.data(), limit=st.integers(1, 4), max_bytes=st.integers(4, 30))
def test_windows_and_pages_reproduce_small_file(root, case, data, limit, max_bytes):
    text = case.draw_text(data)
    (root / "file").write_bytes(case.encode_text(text))
    workspace, lines = case.create_workspace(root), split_lines(text)

    whole = workspace.read_text("file")
    assert (whole.content, whole.encoding, whole.bom) == (text, case.codec, case.bom)
    for start in range(len(lines) + 2):
        window = workspace.read_text("file", line=start + 1, limit=limit)
        assert window.content == "".join(lines[start : start + limit])
    for window in ({"max_bytes": max_bytes}, {"max_bytes": max_bytes, "limit": limit}):
        pages = read_pages(workspace, "file", **window)
        assert "".join(pages) == text
        assert max(len(page.encode()) for page in pages) <= max_bytes


@parametrize_encodings
@settings(max_examples=5)
@given(data=st.data(), max_bytes=st.integers(20_000, 90_000))
def test_windows_and_pages_reproduce_streamed_file(root, case, data, max_bytes):
    chunk = case.draw_text(data) + case.characters[0] * 7 + "\n"
    text = chunk * (MAX_READ_BYTES // len(chunk.encode(case.codec)) + 2) + "last"
    (root / "file").write_bytes(case.encode_text(text))
    workspace, lines = case.create_workspace(root), split_lines(text)

    assert "".join(read_pages(workspace, "file", max_bytes=max_bytes)) == text
    assert "".join(read_pages(workspace, "file", limit=max_bytes // 20)) == text
    for start in (0, data.draw(st.integers(1, len(lines))), len(lines) - 2, len(lines), len(lines) + 9):
        assert workspace.read_text("file", line=start + 1, limit=3).content == "".join(
            lines[start : start + 3]
        )


@pytest.mark.parametrize("codec", ["utf-8", "cp1252", "shift_jis"])
def test_pages_reproduce_file_with_late_non_ascii_text(root, codec):
    text = "plain line\n" * 60_000 + "§ 1\n" * 30_000
    (root / "file").write_bytes(text.encode(codec))
    workspace = Workspace(root, trusted=False, encoding="cp1252" if codec == "utf-8" else codec)
    assert "".join(read_pages(workspace, "file", max_bytes=50_001)) == text
    assert workspace.read_text("file", line=60_001, limit=1).content == "§ 1\n"


@pytest.mark.parametrize("codec", ["iso2022_jp", "iso2022_kr", "hz", "utf-7"])
def test_stateful_codec_is_paged_correctly_or_rejected(workspace, root, codec):
    text = "日本中文日本中文\nabc\n"
    (root / "file").write_bytes(text.encode(codec))
    try:
        assert "".join(read_pages(workspace, "file", max_bytes=7, encoding=codec)) == text
    except FsError as error:
        assert error.kind == "parse_error" and codec in str(error)


@parametrize_encodings
@settings(max_examples=25)
@given(data=st.data())
def test_read_then_write_preserves_bytes(root, case, data):
    stored = case.encode_text(case.draw_text(data))
    (root / "file").write_bytes(stored)
    workspace = case.create_workspace(root)
    read_result = workspace.read_text("file")
    written = workspace.write_text(
        "file", read_result.content, mode="replace", expected_hash=read_result.hash
    )
    assert (root / "file").read_bytes() == stored
    assert written.hash == read_result.hash == "sha256:" + hashlib.sha256(stored).hexdigest()


@pytest.mark.parametrize(("codec", "count"), [("gb18030", 1), ("utf-8", 2), ("utf-8", 3), ("utf-16be", 2)])
def test_read_then_write_preserves_repeated_boms(root, codec, count):
    stored = (BOM * count + "中\n").encode(codec)
    (root / "file").write_bytes(stored)
    workspace = Workspace(root, trusted=True, encoding="gb18030")
    workspace.write_text("file", workspace.read_text("file").content)
    assert (root / "file").read_bytes() == stored


@parametrize_encodings
@settings(max_examples=15)
@given(data=st.data())
def test_edit_changes_only_matched_bytes(root, case, data):
    before, after = case.draw_text(data), case.draw_text(data)
    new = data.draw(st.text(case.characters.replace(BOM, ""), max_size=3))
    assume(before + new)
    (root / "file").write_bytes(case.encode_text(f"{before}<old>{after}"))
    case.create_workspace(root).edit("file", "<old>", new)
    assert (root / "file").read_bytes() == case.encode_text(before + new + after)


@pytest.mark.parametrize(
    ("stored", "old", "new", "expected"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny", b"x\r\ny\r\nc\r\n"),
        (b"a\r\nb\r\n", "a\r\nb", "x\r\ny", b"x\r\ny\r\n"),
        (b"a\r\nb\r\n", "a", "x\ny", b"x\r\ny\r\nb\r\n"),
        (b"a\r\nb\nc\r\n", "b\nc", "x\ny", b"a\r\nx\ny\r\n"),
        (b"a.c abc", "a.c", r"\1$&", rb"\1$& abc"),
    ],
)
def test_edit_is_literal_and_preserves_line_endings(workspace, root, stored, old, new, expected):
    (root / "file").write_bytes(stored)
    workspace.edit("file", old, new)
    assert (root / "file").read_bytes() == expected


MANY_CRLF = "line\r\n" * 1_000_000  # exceeds MAX_WRITE_BYTES
FORMATS = {
    "new file": (None, "é\n", {}, "é\n".encode()),
    "new file with a BOM": (None, BOM + "a", {}, b"\xef\xbb\xbfa"),
    "BOM kept": (b"\xef\xbb\xbfold", "a", {}, b"\xef\xbb\xbfa"),
    "BOM not doubled": (b"\xef\xbb\xbfold", BOM + "a", {}, b"\xef\xbb\xbfa"),
    "BOM explicit and sent": (b"old", BOM + "a", {"bom": True}, b"\xef\xbb\xbfa"),
    "BOM removed": (b"\xef\xbb\xbfold", BOM + "a", {"bom": False}, b"a"),
    "CRLF kept": (b"1\r\n2\r\n3", "a\nb\r\n", {}, b"a\r\nb\r\n"),
    "mixed ends not inherited": (b"1\r\n2\n", "a\nb\r\n", {}, b"a\nb\r\n"),
    "CRLF explicit": (b"1\n", "a\nb\r\n", {"line_ending": "crlf"}, b"a\r\nb\r\n"),
    "LF explicit": (b"1\r\n", "a\n", {"line_ending": "lf"}, b"a\n"),
    "UTF-16 kept": (b"\xfe\xff\x001\x00\r\x00\n", "a\n", {}, b"\xfe\xff\x00a\x00\r\x00\n"),
    "codec explicit": (b"1\r\n", "é\n", {"encoding": "iso-8859-1"}, b"\xe9\r\n"),
    "codec with no BOM explicit": (b"\xef\xbb\xbfold", "é", {"encoding": "cp1252"}, b"\xe9"),
    "UTF-8 explicit over UTF-16": (b"\xff\xfe1\x00", "a", {"encoding": "utf-8"}, b"\xef\xbb\xbfa"),
    "UTF-16 with no BOM": (b"1\x00\r\x00\n\x00", "\n", {"encoding": "utf-16le"}, b"\r\x00\n\x00"),
    "UTF-16 with no BOM or NUL": (b"-N\x87e", "中文", {"encoding": "utf-16le"}, b"-N\x87e"),
    "binary replaced": (b"\0\r\n", "a\n", {}, b"a\n"),
    "large file": ((BOM + MANY_CRLF).encode(), "a\n", {}, b"\xef\xbb\xbfa\r\n"),
    "large file with a late LF": ((MANY_CRLF + "\n").encode(), "a\n", {}, b"a\n"),
}


@pytest.mark.parametrize(("old", "content", "format_options", "expected"), FORMATS.values(), ids=FORMATS)
def test_explicit_format_overrides_inherited_format(workspace, root, old, content, format_options, expected):
    if old is not None:
        (root / "file").write_bytes(old)
    workspace.write_text("file", content, **format_options)
    assert (root / "file").read_bytes() == expected


@pytest.mark.parametrize("padding", [0, 9_000_000])
@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
def test_fallback_codec_applies_only_to_non_utf8_files(root, codec, padding):
    (root / "file").write_bytes(b"." * padding + "é".encode(codec))
    Workspace(root, trusted=True, encoding="cp1252").write_text("file", "ü")
    assert (root / "file").read_bytes() == "ü".encode(codec)


@pytest.mark.parametrize(
    ("stored", "encoding", "cause"),
    [
        (b"caf\xe9\n", None, "--encoding"),
        (b"cut \xe4\xb8", None, "utf-8"),
        (b"\xed\xa0\x80", None, "utf-8"),
        ("no BOM".encode("utf-16le"), None, "UTF-16"),
        (b"\xff\xfea\x00b", None, "utf-16le"),
        (b"\xef\xbb\xbfcaf\xe9", "cp1252", "BOM"),
        (b"undefined \x81", "cp1252", "cp1252"),
        (b"\x89PNG\r\n\x1a\n\0\0", "latin-1", "NUL"),
    ],
)
@pytest.mark.parametrize("window", [{}, {"limit": 5}], ids=["whole", "window"])
def test_undecodable_file_is_rejected_with_cause(root, stored, encoding, cause, window):
    (root / "file").write_bytes(stored)
    with pytest.raises(FsError, match=cause) as raised:
        Workspace(root, trusted=False, encoding=encoding).read_text("file", **window)
    assert raised.value.kind == "binary_file"


@given(st.lists(st.text("a\r\n\u2192", max_size=6), max_size=4))
def test_line_ending_detection_is_independent_of_chunking(chunks):
    text = "".join(chunks)
    assert (detect_line_ending(chunks) == "crlf") == (0 < text.count("\n") == text.count("\r\n"))
    assert with_crlf(text) == text.replace("\r\n", "\n").replace("\n", "\r\n")
