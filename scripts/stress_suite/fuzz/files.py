"""Fuzz targets for cursors, paths and globs, each checked against an independent oracle."""

import base64
import ctypes
import errno
import logging
import os
import re

from acp_server.fs import FsError, Workspace, is_within
from acp_server.fs.paths import Resolver, Root
from acp_server.fs.patterns.globs import compile_glob
from stress_suite.fuzz.inputs import generate_list, generate_text, mutate_bytes, pick_one

_CODECS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gb18030"]
_LETTERS = ["a", "\n", "\r\n", "é", "\u0a0a", "\U0001f600"]
_NAMES = ["..", "..", ".", "", "a", "b", "file", "x", "y", "door", "root", "outside", "absent"]
_GLOB_ATOMS = ["a", "b", "?", "*a", "\\-", "[ab]", "[!a]", "[]-a]", "[b-]", "[[:alpha:]]"]
_GLOB_GROUPS = ["@(", "+(", "*(", "?("]
_GLOB_SYNTAX = [*"a1*?[]!-\\|){,}/é\udcff\ud83d", "..", "[:alpha:]", *_GLOB_GROUPS]
_FNM_EXTMATCH = 32


def build_cursors_check(scratch):
    """Pages concatenate to the full content. A mutated cursor is rejected or yields a substring of it."""
    logging.disable()
    workspace = Workspace(scratch, trusted=False)
    names = sorted(["a", "a b", "é", "\udcff", "file", "z" * 200])
    for name in names:
        (scratch / name).touch()

    def check(provider):
        content, codec = generate_text(provider, _LETTERS, 40), pick_one(provider, _CODECS)
        with open(scratch / "file", "r+b") as file:
            file.truncate(file.write(content.encode(codec)))
        window = {"max_bytes": provider.ConsumeIntInRange(4, 30), "limit": pick_one(provider, [None, 1, 2])}

        def read_page(cursor):
            page = workspace.read_text("file", cursor=cursor, encoding=codec, **window)
            assert len(page.content.encode()) <= window["max_bytes"], (content, codec, window)
            return page.content, page.next_cursor

        def list_names(cursor):
            page = workspace.list_folder(limit=window["limit"] or 3, cursor=cursor)
            return "".join(f"/{entry.name}" for entry in page.entries), page.next_cursor

        _check_pages(provider, read_page, content)
        _check_pages(provider, list_names, "".join(f"/{name}" for name in names))

    return check


def _check_pages(provider, get_page, expected):
    pages = [get_page(None)]
    while pages[-1][1] and len(pages) <= len(expected):
        pages.append(get_page(pages[-1][1]))
    assert "".join(part for part, _ in pages) == expected and not pages[-1][1], (expected, pages)
    cursor = pick_one(provider, pages)[1] or ""
    mutated_payload = base64.urlsafe_b64encode(mutate_bytes(provider, base64.urlsafe_b64decode(cursor)))
    for mutated_cursor in (os.fsdecode(mutate_bytes(provider, cursor.encode())), mutated_payload.decode()):
        try:
            assert get_page(mutated_cursor)[0] in expected, (expected, mutated_cursor)
        except FsError as error:
            assert error.kind in ("parse_error", "hash_mismatch"), (expected, mutated_cursor, error)


def build_paths_check(scratch):
    """A path resolves as in the kernel or is denied, and never resolves outside the root."""
    root = scratch / "root"
    for directory in (root, root / "a", root / "a/b", scratch / "outside"):
        directory.mkdir()
        (directory / "file").touch()
    links = [root / "x", root / "a/y", scratch / "door"]
    resolver = Resolver([Root(root)])

    def generate_path(provider):
        start = pick_one(provider, [[], [], [str(root)], [str(scratch)]])
        return (
            "/".join(start + generate_list(provider, 6, lambda: pick_one(provider, _NAMES))).lstrip(
                "/" * (not start)
            )
            or "."
        )

    def check(provider):
        for link in links:
            link.unlink(missing_ok=True)
            link.symlink_to(generate_path(provider))
        path, follow = generate_path(provider), provider.ConsumeBool()
        path_and_targets = [path, *map(os.readlink, links)]
        expected, fd_count_before = (
            _resolve_with_kernel(os.path.join(root, path), follow),
            len(os.listdir("/proc/self/fd")),
        )
        try:
            with resolver.resolve(path, follow=follow) as location:
                assert is_within(location.path, str(root)), path_and_targets
                assert is_within(os.readlink(f"/proc/self/fd/{location.directory_fd}"), str(root)), (
                    path_and_targets
                )
                actual = location.path if location.info else location.walk_errno or errno.ENOENT
                # A caller must not learn why an outside symlink is broken, so resolution may proceed further.
                is_broken = links[-1].name in "".join(path_and_targets) and not os.path.exists(links[-1])
                assert actual == expected or is_broken, (actual, expected, follow, path_and_targets)
        except FsError as error:
            assert error.kind in ("path_outside_workspace", "symlink_escape"), path_and_targets
            # A path can re-enter the root only through its ancestors, or a symlink that resolves into it.
            mentions_outside = re.search("outside|door", "".join(path_and_targets))
            assert mentions_outside or not is_within(str(expected), str(root)), (
                expected,
                follow,
                path_and_targets,
            )
        assert len(os.listdir("/proc/self/fd")) == fd_count_before, path_and_targets

    return check


def _resolve_with_kernel(path, follow):
    """Return the path to which the kernel resolves `path`, or the errno."""
    try:
        fd = os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
    except OSError as error:
        return error.errno
    try:
        return os.readlink(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)


def build_globs_check(_):
    """Any text compiles or gives parse_error, and matches literally if escaped.

    Matching agrees with glibc.
    """
    fnmatch = ctypes.CDLL(None).fnmatch

    def check(provider):
        pattern, name = (
            _generate_valid_glob(provider, 2),
            "a" * provider.ConsumeBool() + generate_text(provider, "ab-", 3),
        )
        if name.isprintable() and name and "/" not in name:
            expected = fnmatch(pattern.encode(), name.encode(), _FNM_EXTMATCH) == 0
            assert bool(compile_glob(pattern).matches_file(name)) == expected, (pattern, name, expected)

        arbitrary_text = generate_text(provider, _GLOB_SYNTAX)
        try:
            compile_glob(arbitrary_text).enter(arbitrary_text)
        except FsError as error:
            assert error.kind == "parse_error", arbitrary_text
        if arbitrary_text and "/" not in arbitrary_text:
            literal = compile_glob("".join(f"\\{character}" for character in arbitrary_text)).matches_file
            assert literal(arbitrary_text) and not literal(arbitrary_text + "a"), arbitrary_text

    return check


def _generate_valid_glob(provider, depth):
    """Return a single-component pattern. `*` never directly precedes a group, which glibc mishandles."""
    pattern = ""
    for _ in range(provider.ConsumeIntInRange(1, 3)):
        piece = pick_one(provider, _GLOB_ATOMS + _GLOB_GROUPS * bool(depth))
        if piece in _GLOB_GROUPS:
            choices = [
                _generate_valid_glob(provider, depth - 1) for _ in range(provider.ConsumeIntInRange(1, 2))
            ]
            piece += "|".join(choices) + ")"
        pattern += piece
    return pattern
