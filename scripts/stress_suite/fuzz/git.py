"""Fuzz targets for the parsers of git's files, with git as the oracle."""

import io
import itertools
import os
import re
import subprocess

from acp_server.fs.git.config import parse_settings
from acp_server.fs.git.index import TrackedPaths, read_index_entries
from acp_server.fs.patterns.gitignore import GitignorePatterns, split_ignore_lines
from stress_suite.fuzz.inputs import generate_list, generate_text, mutate_bytes, pick_one

_RULE_TOKENS = [
    "a",
    "b",
    "/",
    "*",
    "**",
    "?",
    "[",
    "]",
    "!",
    "-",
    "\\",
    " ",
    "#",
    "\n",
    "\r\n",
    "[:alpha:]",
    "é",
]
_NAME_TOKENS = ["a", "b", "a", "b", "-", "]", " ", "!", "é", "\udcff"]
_CONFIG_TOKENS = [
    "[core]",
    "[include]",
    '[includeIf "gitdir:',
    '"]',
    "\n",
    "\n",
    "\r\n",
    "hooksPath = ",
    "path=",
    "a",
]
_CONFIG_TOKENS += [" ", "\t", '"', "\\", "\\\n", "#", ";", "[", "]", "n", "=", "é"]
_READ_KEYS = re.compile(r"core\.hookspath|include(?:if\b.*)?\.path", re.S)
# Not compared: in git, the stars of `a**/` match across directories, and `a-[:alpha:]` is a range.
_KNOWN_DIFFERENCES = re.compile(rb"[^/*\n]\*\*|-\[:")
_EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


def _run_git(directory, *arguments, data=b""):
    return subprocess.run(["git", *arguments], cwd=directory, input=data, capture_output=True)


def build_gitignore_check(scratch):
    """The deciding rule is the one that `git check-ignore` reports."""
    _run_git(scratch, "init")
    command = ["git", "check-ignore", "--no-index", "--stdin", "-z", "--verbose", "--non-matching"]
    oracle = subprocess.Popen(command, cwd=scratch, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    directories = itertools.cycle("12")  # git reloads a directory's rules after visiting another

    def check(provider):
        rules = os.fsencode(generate_text(provider, _RULE_TOKENS, 16))
        if _KNOWN_DIFFERENCES.search(rules):
            return
        directory = scratch / next(directories)
        names = [
            "".join(generate_list(provider, 3, lambda: pick_one(provider, _NAME_TOKENS))) or "a"
            for _ in range(3)
        ]
        names = names[: provider.ConsumeIntInRange(1, 3)]
        directory.mkdir(exist_ok=True)
        (directory / ".gitignore").unlink(missing_ok=True)
        (directory / ".gitignore").write_bytes(rules)
        oracle.stdin.write(os.fsencode("/".join([directory.name, *names])) + b"\0")
        oracle_output = b""
        while oracle_output.count(0) < 4:
            assert oracle.poll() is None, (rules, names)
            oracle_output += oracle.stdout.read(4096)
        patterns = GitignorePatterns(split_ignore_lines(rules), fold_case=False)
        for depth in range(1, len(names) + 1):
            rule = patterns.match("/".join(names[:depth]), is_directory=depth < len(names))
            if rule:
                prefix = "".join(f"{name}/" for name in names[: depth - 1])
                assert patterns.filter_candidates(prefix, [names[depth - 1], "z"])[0] == names[depth - 1], (
                    rules,
                    names,
                )
            if rule and not rule.negated:
                break
        assert (rule.index + 1 if rule else 0) == int(oracle_output.split(b"\0")[1] or 0), (
            rules,
            names,
            oracle_output,
        )

    return check


def build_git_config_check(scratch):
    """For a config that git accepts, hooksPath and include values equal those of `git config`."""

    def check(provider):
        start = pick_one(provider, ["[core]\nhooksPath = ", "[include]", '[includeIf "gitdir:', "\ufeff"])
        config = (
            start + generate_text(provider, _CONFIG_TOKENS) + pick_one(provider, ["", "\n", '"]\npath = a'])
        ).encode()
        actual = [value for key, value in parse_settings(config) if _READ_KEYS.fullmatch(key)]
        result = _run_git(scratch, "config", "--file", "-", "--list", "-z", data=config)
        if result.returncode == 0:
            settings = [os.fsdecode(setting).partition("\n") for setting in result.stdout.split(b"\0")]
            expected = [
                value if separator else "true"
                for key, separator, value in settings
                if _READ_KEYS.fullmatch(key)
            ]
            # Versions of git differ on whether white space within a value becomes spaces.
            assert _normalize_whitespace(actual) == _normalize_whitespace(expected), (
                config,
                actual,
                expected,
            )

    return check


def _normalize_whitespace(values):
    return [re.sub("[\t\r]", " ", value) for value in values]


def build_git_index_check(scratch):
    """An index written by git yields the paths of `git ls-files`. A corrupted index raises no exception."""
    _run_git(scratch, "init")
    index, words = (
        scratch / ".git/index",
        [*_NAME_TOKENS, "/", "/", "x" * 70, "y" * 650],
    )  # 6 words still fit in PATH_MAX

    def check(provider):
        index.unlink(missing_ok=True)
        names = generate_list(provider, 8, lambda: generate_text(provider, words, 6))
        entries = "".join(f"100644 {_EMPTY_BLOB}\t{name}\0" for name in ["first", *names])
        version, flag_arguments = (
            pick_one(provider, "234"),
            pick_one(provider, [[], ["--skip-worktree", "first"]]),
        )
        _run_git(scratch, "update-index", "-z", "--index-info", data=os.fsencode(entries))
        _run_git(scratch, "update-index", "--index-version", version, *flag_arguments)
        expected = os.fsdecode(_run_git(scratch, "ls-files", "-z").stdout).split("\0")[:-1]
        tracked = TrackedPaths(name for name, _ in read_index_entries(io.BytesIO(index.read_bytes()), 20))
        for name in {"first", *names, *(name.rpartition("/")[0] for name in names)} - {""}:
            has_tracked_child = any(path.startswith(name + "/") for path in expected)
            assert tracked.contains_path(name, is_directory=False) == (name in expected), (
                version,
                name,
                expected,
            )
            assert tracked.contains_path(name, is_directory=True) == (
                name in expected or has_tracked_child
            ), (
                version,
                name,
                expected,
            )
        data = mutate_bytes(provider, index.read_bytes())
        assert len(list(read_index_entries(io.BytesIO(data), 20))) <= len(data) // 60, data

    return check
