"""Lossless conversion between bytes and text, without guessing encodings.

Decoded text is accepted only if it encodes back to the same bytes. So a read followed by a write leaves a
file unchanged, an edit changes only its match, and the encoded length of a substring gives its end offset.
"""

import codecs
import functools
import io
from collections.abc import Iterable
from typing import Literal, NamedTuple

from acp_server.fs.errors import FsError, quote

LineEnding = Literal["lf", "crlf"]

UTF8 = "utf-8"
BOM = "\ufeff"
HEAD_BYTES = 4096  # a NUL within this prefix marks a file as binary

# UTF-32LE must precede UTF-16LE, whose BOM is a prefix of its own.
_BOM_BY_CODEC = {codec: BOM.encode(codec) for codec in (UTF8, "utf-32le", "utf-32be", "utf-16le", "utf-16be")}
_ALL_BOMS = tuple(_BOM_BY_CODEC.values())
# Maps Python's codec names to those of other ACP implementations. This module adds the BOM, never the codec.
_CANONICAL_NAMES = {
    "utf-8-sig": UTF8,
    "utf-16": "utf-16le",
    "utf-16-le": "utf-16le",
    "utf-16-be": "utf-16be",
    "utf-32": "utf-32le",
    "utf-32-le": "utf-32le",
    "utf-32-be": "utf-32be",
}
# These are not character sets, or are stateful, so that a window cannot be decoded independently.
_UNSUPPORTED_CODECS = ("idna", "punycode", "raw-unicode-escape", "unicode-escape", "hz", "iso2022", "utf-7")


class TextFormat(NamedTuple):
    """The storage format of a text file. `line_ending` is `crlf` only if every line ends with CRLF."""

    encoding: str = UTF8
    bom: bool = False
    line_ending: LineEnding = "lf"


class _IrreversibleError(UnicodeError):
    """Valid text that does not round-trip. For example, cp932 has two codes for some characters."""


class Codec(NamedTuple):
    """A candidate encoding of a file."""

    name: str
    bom_bytes: bytes = b""  # the BOM that the file starts with

    def decode(self, data: bytes, *, final: bool = True) -> str:
        """Decode `data` strictly. Unless `final`, omit an incomplete trailing character."""
        text = data.decode(self.name) if final else codecs.getincrementaldecoder(self.name)().decode(data)
        if self.name not in _BOM_BY_CODEC:
            reencoded = text.encode(self.name, "replace")
            if reencoded != (data if final else data[: len(reencoded)]):
                raise _IrreversibleError
        return text

    def detect_format(self, text: str) -> TextFormat:
        return TextFormat(self.name, bool(self.bom_bytes), detect_line_ending([text]))


class Encodings(NamedTuple):
    """The codecs for a file without a BOM: `explicit` from the request, or `fallback` if UTF-8 fails."""

    explicit: str | None = None
    fallback: str | None = None

    def get_candidates(self, head: bytes) -> list[Codec]:
        """Return the codecs to try, in order, for a file that starts with `head`."""
        if head.startswith(_ALL_BOMS):
            codec_list = [
                next(
                    Codec(name, bom_bytes)
                    for name, bom_bytes in _BOM_BY_CODEC.items()
                    if head.startswith(bom_bytes)
                )
            ]
        else:
            codec_list = _get_codecs_without_bom(self)
        if head.find(0, 0, HEAD_BYTES) < 0:
            return codec_list
        return [codec for codec in codec_list if _is_wide(codec.name) and not _has_nul(codec, head)]

    def decode(self, data: bytes, path: str) -> tuple[str, Codec]:
        """Decode the whole file `data`. Return its text, without the BOM, and the codec used."""
        candidates, decode_error = self.get_candidates(data), None
        for codec in candidates:
            try:
                return codec.decode(data[len(codec.bom_bytes) :]), codec
            except UnicodeError as error:
                decode_error = error
        raise make_decode_error(path, candidates, decode_error)


@functools.lru_cache(maxsize=32)
def _get_codecs_without_bom(encodings: Encodings) -> list[Codec]:
    names = [encodings.explicit] if encodings.explicit else [UTF8, encodings.fallback]
    return [Codec(name) for name in dict.fromkeys(names) if name]


def _is_wide(codec: str) -> bool:
    return codec in _BOM_BY_CODEC and codec != UTF8


def _has_nul(codec: Codec, head: bytes) -> bool:
    return "\0" in head[:HEAD_BYTES].decode(codec.name, "ignore")


def make_decode_error(path: str, candidates: list[Codec], decode_error: UnicodeError | None) -> FsError:
    """Build the error for a file that none of `candidates` decodes. `decode_error` is from the last one."""
    if not candidates:
        return FsError("binary_file", f"{quote(path)} holds NUL bytes: it is binary, or UTF-16 with no BOM")
    names = " or ".join(codec.name for codec in candidates)
    if candidates[0].bom_bytes:
        cause = f"{quote(path)} starts with a {names} BOM, but is not valid {names}"
        return FsError("binary_file", cause, "Ask the user to repair it.")
    if isinstance(decode_error, _IrreversibleError):
        cause = (
            f"{quote(path)} is {candidates[-1].name} text, but saving it again would change some of its bytes"
        )
        return FsError("binary_file", cause, "Ask the user to convert it to UTF-8.")
    cause = f"{quote(path)} is not valid {names} text"
    if names == UTF8:
        return FsError("binary_file", cause, option="--encoding NAME")
    return FsError(
        "binary_file", cause, "If it is text, it is in another codec: name that, or save it as UTF-8."
    )


def normalize_codec_name(name: str) -> str:
    """Return the canonical name of the codec `name`. Raise `parse_error` if it is unsupported."""
    try:
        python_name = codecs.lookup(name).name
        if not python_name.startswith(_UNSUPPORTED_CODECS) and "\n".encode(python_name):
            return _CANONICAL_NAMES.get(python_name, python_name.replace("iso8859", "iso-8859"))
    except LookupError, ValueError:
        pass
    raise FsError(
        "parse_error", f"Unknown or unsupported encoding {quote(name)}", "Use a name such as utf-8 or cp1252."
    )


def detect_line_ending(chunks: Iterable[str]) -> LineEnding:
    """Return `crlf` if `chunks` contain newlines and all of them are CRLF. Stops at the first bare LF."""
    ending: LineEnding = "lf"
    previous = ""
    for chunk in filter(None, chunks):
        if "\n" in chunk:
            if has_bare_lf("\r" + chunk if previous.endswith("\r") else chunk):
                return "lf"
            ending = "crlf"
        previous = chunk
    return ending


def has_bare_lf(text: str) -> bool:
    first = text.find("\n")
    if first < 0 or text[first - 1 : first] != "\r":
        return first >= 0
    # The decoder detects the newline types in one pass, twice as fast as counting both.
    decoder = io.IncrementalNewlineDecoder(None, translate=False)
    decoder.decode(text, final=True)
    return decoder.newlines not in ("\r\n", ("\r", "\r\n"))


def get_utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n") if "\r" in text else text  # searching for one character is much faster


def with_crlf(text: str) -> str:
    return with_lf(text).replace("\n", "\r\n") if has_bare_lf(text) else text


def choose_format(
    old_format: TextFormat,
    encoding: str | None,
    bom: bool | None,
    line_ending: LineEnding | None,
    content_has_bom: bool,
) -> TextFormat:
    """Return the format with the requested values, taking those that are None from `old_format`."""
    encoding = normalize_codec_name(encoding) if encoding is not None else old_format.encoding
    if line_ending not in (None, "lf", "crlf"):
        raise FsError("parse_error", "The line ending must be lf or crlf")
    if bom is None:
        # Without a BOM, a later read could not detect that the file is UTF-16 or UTF-32.
        becomes_wide = _is_wide(encoding) and encoding != old_format.encoding
        bom = encoding in _BOM_BY_CODEC and (old_format.bom or content_has_bom or becomes_wide)
    elif bom and encoding not in _BOM_BY_CODEC:
        raise FsError("parse_error", f"The {encoding} encoding has no BOM", "Leave out bom, or use utf-8.")
    return TextFormat(encoding, bom, line_ending or old_format.line_ending)


def encode(text: str, text_format: TextFormat) -> bytes:
    """Encode `text` in `text_format`. Raise `parse_error` if that would be lossy."""
    try:
        data = text.encode(text_format.encoding)
        # Some legacy codecs substitute a similar character instead of raising.
        if text_format.encoding in _BOM_BY_CODEC or data.decode(text_format.encoding) == text:
            return _BOM_BY_CODEC[text_format.encoding] + data if text_format.bom else data
        description = "A character of the text"
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        description = f"U+{ord(text[error.start]):04X} on line {line}"
    raise FsError(
        "parse_error",
        f"{description} cannot be stored as {text_format.encoding}",
        "Replace that character, or specify another encoding.",
    )
