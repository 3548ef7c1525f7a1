"""The scan for paths to mask, with the path rules as the oracle."""

import os
import tempfile
import time
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from acp_server.fs import PathRules
from acp_server.sandbox import listings, path_scanner
from acp_server.sandbox.plan import Mount, MountType, get_mount_type
from support.trees import create_files

DIRECTORIES = st.lists(st.sampled_from(["a", "b", "private", ".ssh"]), max_size=3)
NAMES = st.sampled_from(["x.txt", "README", ".env", ".env.example", "k.pem", "uv.lock"])
FILES = st.lists(
    st.builds(lambda directories, name: "/".join([*directories, name]), DIRECTORIES, NAMES), max_size=10
)
PATTERNS = st.lists(
    st.sampled_from(["private/", "!README", "/a", "*.lock", "!a/b", "b/*.txt", "!.env"]), max_size=3
)


@settings(max_examples=80)
@mock.patch.object(listings, "_COARSEST_FILE_TIME_NS", -(10**9))  # as if the tree were old
@given(FILES, FILES, PATTERNS, PATTERNS)
def test_scan_agrees_with_rules_when_listings_are_cached(initial_files, added_files, hide, protect):
    rules = PathRules(hide=hide, protect=protect, hide_secrets=True, protect_git=False)
    listing_cache, candidate_cache = listings.ListingCache(), {}
    with tempfile.TemporaryDirectory() as directory:
        root = os.path.realpath(directory)
        oracle = rules.anchor_to([root])
        for new_files, all_files in (
            (initial_files, initial_files),
            (added_files, initial_files + added_files),
        ):
            create_files(Path(root), *new_files)
            scanner = path_scanner.PathScanner(rules, [root], (), listing_cache, candidate_cache)
            scanner.scan_tree(root, MountType.WRITE)
            plan = {root: Mount(MountType.WRITE)} | scanner.rule_mounts
            for path in (f"{root}/{name}" for name in all_files):
                expected_kind = MountType.READ if oracle.is_protected(path, False) else MountType.WRITE
                assert get_mount_type(path, plan) is (
                    MountType.HIDDEN if oracle.is_hidden(path, False) else expected_kind
                ), path
            time.sleep(0.011)  # one tick of the file timestamp clock
