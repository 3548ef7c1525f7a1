"""Gitignore syntax, one path at a time. test_ignore.py compares whole trees with git."""

import pytest

from acp_server.fs.patterns.gitignore import GitignorePatterns, GitignoreRule, split_ignore_lines

# (pattern, matching paths, non-matching paths). A directory has a trailing slash.
CASES = [
    ("*.log", ["a.log", ".log", "x/y/a.log", "a.log/", "a\nb.log", "\udcff.log"], ["a.log/x", "a.log\n"]),
    ("build/", ["build/", "x/build/"], ["build", "build/x", "build/x/", "rebuild/"]),
    ("/top", ["top", "top/"], ["x/top", "top/x"]),
    ("a/*", ["a/b", "a/b/"], ["a/", "a/b/c", "x/a/b"]),
    ("dir/**", ["dir/a", "dir/a/b/"], ["dir/", "dir", "x/dir/a"]),
    ("dir/**/", ["dir/a/", "dir/a/b/"], ["dir/", "dir/a"]),
    ("a/***/b", ["a/b", "a/x/y/b", "a/x\ny/b"], ["a/xb", "ab"]),
    ("**/a/b", ["a/b", "x/y/a/b"], ["xa/b"]),
    ("**", ["a", "a/b/"], []),
    ("*/", ["a/", "a/b/"], ["a", "a/b"]),
    ("a**b", ["ab", "axb"], ["a/b"]),
    ("a  ", ["a"], ["a "]),
    ("a\\  ", ["a "], ["a", "a  "]),
    ("a\\\\ ", ["a\\"], ["a\\ "]),
    ("a\t", ["a\t"], ["a"]),
    (" a", [" a"], ["a"]),
    ("voilà", ["voilà"], ["voila"]),
    ("?", ["a", "\udcff"], ["é"]),
    ("\\#a", ["#a"], []),
    ("\\!a", ["!a"], ["a"]),
    ("\\*", ["*"], ["a"]),
    ("x/a[!b]c", ["x/axc"], ["x/abc", "x/a/c"]),
    ("x/a[+-9]c", ["x/a.c"], ["x/a/c"]),
    ("[]a-]", ["]", "a", "-"], ["b"]),
    ("[\\]x]", ["]", "x"], ["\\"]),
    ("[[:digit:]_]", ["7", "_"], ["d", ":"]),
    ("[z-a]", ["z"], ["a", "m"]),
    ("(?:.+/)", ["(x:.+/)"], ["a"]),
]


def is_match(patterns, path):
    return patterns.match(path.removesuffix("/"), path.endswith("/")) is not None


@pytest.mark.parametrize(("pattern", "matched", "unmatched"), CASES)
def test_pattern_matches_only_path_itself(pattern, matched, unmatched):
    patterns = GitignorePatterns([pattern], fold_case=False)
    assert [path for path in matched + unmatched if is_match(patterns, path)] == matched


@pytest.mark.parametrize("line", ["", "  ", "# a", "/", "!", "a\\", "[a", "[[:nope:]]", "a//b", "a//", "[/]"])
def test_blank_and_invalid_lines_produce_no_rule(line):
    assert [rule.text for rule in GitignorePatterns([line, "b"], fold_case=False).rules] == ["b"]


def test_line_longer_than_max_path_produces_no_rule():
    assert GitignorePatterns(["a" * 2**20], fold_case=False).rules == []


def test_last_matching_rule_is_returned():
    patterns = GitignorePatterns(["# logs", "*.log", "!keep.log ", "keep.log/"], fold_case=False)
    assert patterns.match("keep.log", False) == GitignoreRule(
        2, "!keep.log", negated=True, directories_only=False
    )
    assert patterns.match("keep.log", True) == GitignoreRule(
        3, "keep.log/", negated=False, directories_only=True
    )


def test_only_ascii_is_case_folded():
    patterns = GitignorePatterns(["Read[L-N]e", "É", "x[!a]"], fold_case=True)
    paths = ["README", "readme", "É", "é", "xA", "Xb"]
    assert [path for path in paths if is_match(patterns, path)] == ["README", "readme", "É", "Xb"]


def test_rule_does_not_match_across_names_in_batch():
    patterns = GitignorePatterns(["a*z", "d/**/q", "d/a?"], fold_case=False)
    assert patterns.filter_candidates("d/", ["a", "z"]) == []
    assert patterns.filter_candidates("d/", ["a", "q", "z"]) == ["q"]


def test_ignore_file_may_have_bom_crlf_and_invalid_utf8():
    assert split_ignore_lines(b"\xef\xbb\xbfa\r\n\xff\r\nb\rc") == ["a", "\udcff", "b\rc"]


def test_many_rules_and_wildcards_match_without_backtracking():
    patterns = GitignorePatterns(["*a" * 60 + "b", *(f"made/{n}.*" for n in range(5000))], fold_case=False)
    assert patterns.match("a" * 250, False) is None
    assert patterns.match("made/4321.o", False).index == 4322
