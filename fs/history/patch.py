"""Formats a comparison as a patch for `git apply` (see git-diff). Unrepresentable changes become comments."""

import base64
import hashlib
import os
import re
import zlib
from collections.abc import Iterator

from acp_server.fs.diffs import iter_hunks
from acp_server.fs.history import descriptions, git_metadata, vcs
from acp_server.fs.history.changes import Change, get_display_path
from acp_server.fs.history.comparison import Comparison
from acp_server.fs.history.scope import is_in_git_directory
from acp_server.fs.history.trees import DIRECTORY, LINK, TreeNode

_BINARY_LINE_BYTES = 52
_LENGTH_LETTERS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')


def generate_patch(comparison: Comparison) -> Iterator[bytes]:
    """Yield the patch in chunks. Comments come first, where git ignores them."""
    for repository in comparison.list_repository_changes():
        for line in descriptions.describe_repository_change(repository):
            yield _format_comment(f"{get_display_path(repository.path, comparison.root)}: {line}")
    for path in comparison.entry.unscanned_paths:
        yield _format_comment(f"{path}: {descriptions.UNSCANNED}")
    # In a repository, git resolves paths from the repository root, and silently skips those outside the
    # current directory.
    enclosing_repository = git_metadata.find_readable_repository(comparison.root)
    patch_root = enclosing_repository.work_tree if enclosing_repository else comparison.root
    for change in comparison.iter_file_changes():
        path = get_display_path(change.path, comparison.root)
        annotations = descriptions.list_annotations(change)
        if not _is_representable(change, get_display_path(change.path, patch_root)):
            yield _format_comment(f"{path}: {', '.join([change.kind, *annotations])}; not in this patch")
        elif change.auto_executed or (
            change.before and change.after and (change.before.mode ^ change.after.mode) & ~0o111
        ):
            yield _format_comment(f"{path}: {', '.join(annotations)}")
    algorithm = "sha256" if enclosing_repository and enclosing_repository.hash_bytes == 32 else "sha1"
    for change in comparison.iter_file_changes():
        if _is_representable(change, path := get_display_path(change.path, patch_root)):
            before, after = (
                node if node and node.kind != DIRECTORY else None for node in (change.before, change.after)
            )
            for sides in (
                [(before, None), (None, after)]
                if before and after and before.kind != after.kind
                else [(before, after)]
            ):
                yield from _generate_file_patch(
                    comparison, os.fsencode(path), Change(change.path, *sides), algorithm
                )


def _is_representable(change: Change, path: str) -> bool:
    if vcs.find_directory(f"/{path}"):
        return False
    if change.hidden or change.exclusion_reason or path.startswith("/") or is_in_git_directory(f"/{path}"):
        return False
    return any(node and node.kind != DIRECTORY for node in (change.before, change.after))


def _generate_file_patch(
    comparison: Comparison, path: bytes, change: Change, algorithm: str
) -> Iterator[bytes]:
    before, after = change.before, change.after
    before_name, after_name = _quote_name(b"a/" + path), _quote_name(b"b/" + path)
    header = b"diff --git %s %s\n" % (before_name, after_name)
    if before and after:
        if _get_git_mode(before) != _get_git_mode(after):
            header += b"old mode %s\nnew mode %s\n" % (_get_git_mode(before), _get_git_mode(after))
        elif before.digest == after.digest:
            return
    else:
        header += b"%s file mode %s\n" % (b"new" if after else b"deleted", _get_git_mode(change.node))
    yield header
    if before and after and before.digest == after.digest:
        return
    mode = (
        b" " + _get_git_mode(before)
        if before and after and _get_git_mode(before) == _get_git_mode(after)
        else b""
    )
    yield b"index %s..%s%s\n" % (
        *(_compute_blob_id(comparison, node, algorithm) for node in (before, after)),
        mode,
    )
    if (texts := comparison.read_texts(change)) is None:
        yield b"GIT binary patch\n"
        yield from _generate_binary_literal(comparison, after)
        yield from _generate_binary_literal(comparison, before)
    elif any(texts):
        end = b"\t\n" if b" " in path else b"\n"
        yield (
            b"--- "
            + (before_name + end if before else b"/dev/null\n")
            + b"+++ "
            + (after_name + end if after else b"/dev/null\n")
        )
        yield from map(bytes, iter_hunks(*texts))


def _generate_binary_literal(comparison: Comparison, node: TreeNode | None) -> Iterator[bytes]:
    yield b"literal %d\n" % (node.size if node else 0)
    deflate = zlib.compressobj(1)
    for chunk in comparison.stream_content(node):
        yield _encode_base85_lines(deflate.compress(chunk))
    yield _encode_base85_lines(deflate.flush()) + b"\n"


def _encode_base85_lines(data: bytes) -> bytes:
    segments = (
        data[offset : offset + _BINARY_LINE_BYTES] for offset in range(0, len(data), _BINARY_LINE_BYTES)
    )
    return b"".join(
        b"%c%s\n" % (_LENGTH_LETTERS[len(segment) - 1], base64.b85encode(segment, pad=True))
        for segment in segments
    )


def _compute_blob_id(comparison: Comparison, node: TreeNode | None, algorithm: str) -> bytes:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    if node is None:
        return b"00" * digest.digest_size
    digest.update(b"blob %d\0" % node.size)
    for chunk in comparison.stream_content(node):
        digest.update(chunk)
    return digest.hexdigest().encode()


def _get_git_mode(node: TreeNode) -> bytes:
    return b"120000" if node.kind == LINK else b"100755" if node.mode & 0o100 else b"100644"


def _quote_name(name: bytes) -> bytes:
    return b'"%s"' % _escape_bytes(name) if _NEEDS_ESCAPE.search(name) else name


def _escape_bytes(text: bytes) -> bytes:
    return _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % match[0][0], text)


def _format_comment(text: str) -> bytes:
    return b"# " + _escape_bytes(os.fsencode(text)) + b"\n"
