"""Deterministic input files and directory trees, each created on first use."""

import functools
import os
import shutil
import subprocess
from collections.abc import Callable
from typing import NamedTuple

KIB, MIB = 1024, 1024 * 1024

CODE = '    total = add(total, "item %07d", weight=3)  # keep the sum\n'
CRLF = CODE.replace("\n", "\r\n")
PROSE = "%07d Перевод готов, 翻译已经完成, tradução concluída 🎉\n"
LOG = "2025-03-04T05:06:07Z INFO request %09d served in 12 ms from the cache of the eastern node\n"
LOG_LINE_BYTES = len(LOG % 0)

_SUFFIXES = (".py", ".ts", ".md", ".json")
# No rule matches a .py file, so a peer that skips nested ignore files returns the same matches.
_IGNORE_RULES = (
    "*.log\n*.pyc\nbuild/\ndist/\n/coverage\n.cache/\n*.tmp\ndocs/**/*.html\n*.json\n!file3.json\n"
)


@functools.cache
def generate_text(size, line=CODE):
    """Return numbered copies of `line`, padded to exactly `size` bytes of UTF-8."""
    lines = "".join(line % number for number in range(size // len((line % 0).encode())))
    return lines + "." * (size - len(lines.encode()))


class BenchmarkInput(NamedTuple):
    name: str
    create: Callable

    def materialize(self, context):
        path, marker = context.workspace / self.name, context.temporary_directory / "made" / self.name
        if not marker.exists():
            shutil.rmtree(path, ignore_errors=True)  # remove a partially created input
            path.parent.mkdir(parents=True, exist_ok=True)
            self.create(path)
            os.sync()  # otherwise the first measured fsync would flush this data
            marker.mkdir(parents=True)
        return path


def define_text_file(size, line=CODE, name="code", encoding="utf-8"):
    return BenchmarkInput(
        f"{name}-{size}.txt", lambda path: path.write_text(generate_text(size, line), encoding)
    )


def define_log_file(size):
    def create(path):
        with open(path, "w") as stream:
            stream.writelines(LOG % number for number in range(size // LOG_LINE_BYTES))

    return BenchmarkInput(f"server-{size}.log", create)


def list_entry_names(count):
    return [f"entry-{number:06}.txt" for number in range(count)]


def define_directory(count):
    return BenchmarkInput(f"folder-{count}", lambda path: _create_empty_files(path, list_entry_names(count)))


def list_tree_paths(count):
    """Return `count` paths: 20 files per directory, 24 directories per package, and 25% ending in .py."""
    return [
        f"package{n // 480}/part{n // 120 % 4}/module{n // 20 % 6}/file{n % 20}{_SUFFIXES[n % 4]}"
        for n in range(count)
    ]


def define_repository(count):
    """Define a git repository with a .gitignore in each package and all other unignored files staged."""

    def create(path):
        _create_empty_files(path, list_tree_paths(count))
        for package in path.iterdir():
            (package / ".gitignore").write_text(_IGNORE_RULES)
        subprocess.run(["git", "init", "--quiet", path], check=True)
        subprocess.run(["git", "-C", path, "add", "--all"], check=True)

    return BenchmarkInput(f"repository-{count}", create)


def _create_empty_files(path, names):
    for parent in set(map(os.path.dirname, names)):
        (path / parent).mkdir(parents=True, exist_ok=True)
    for name in names:
        os.mknod(f"{path}/{name}", 0o644)
