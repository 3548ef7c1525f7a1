"""The index and ref parsers, compared with real git."""

import contextlib
import random
import subprocess

import pytest

from acp_server.fs import PathRules
from acp_server.fs.git import refs, reftable
from acp_server.fs.git.index import SKIP_WORKTREE, parse_index, read_index
from acp_server.fs.git.repository import find_repository_at
from support.git_formats import FORMATS, use_current_git
from support.trees import create_files, git

HASH_BYTES = {"sha1": 20, "sha256": 32}


@pytest.fixture(autouse=True)
def _use_current_git(monkeypatch):
    use_current_git(monkeypatch)


def pipe_to_git(root, lines, *arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
    subprocess.run(command, cwd=root, input="".join(lines), text=True, check=True)


def format_entries(index):
    """Format as `git ls-files --stage -t` does."""
    return "".join(
        f"{'S' if index.get_flags(fields) & SKIP_WORKTREE else 'H'} {int.from_bytes(fields[24:28]):06o} "
        f"{fields[40 : 40 + index.hash_bytes].hex()} 0\t{name.decode()}\n"
        for name, fields in index.entries
    )


def corrupt_bytes(generator, data):
    corrupted = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        corrupted[generator.randrange(len(data))] = generator.choice([0, 0xFF, generator.randrange(256)])
    return bytes(corrupted[: generator.choice([None, None, generator.randrange(len(data))])])


@pytest.mark.parametrize("version", ["2", "4"])
@pytest.mark.parametrize("hash_name", HASH_BYTES)
def test_split_index_matches_git_after_random_updates(root, hash_name, version):
    generator = random.Random(hash_name + version)
    git(root, "init", f"--object-format={hash_name}")
    git(root, "config", "splitIndex.maxPercentChange", "100")
    names = sorted(f"directory{number % 7}/{'x' * (number % 9)}{number}" for number in range(400))

    def update_entries(selected, modes):
        object_id = generator.randbytes(HASH_BYTES[hash_name]).hex()
        lines = (f"{generator.choice(modes)} {object_id}\t{name}\n" for name in selected)
        pipe_to_git(root, lines, "update-index", "--index-info")

    update_entries(names[::2] + names[:200], ["100644"])
    git(root, "update-index", "--index-version", version)
    git(root, "update-index", "--split-index")
    for _ in range(8):
        start = generator.randrange(len(names))
        update_entries(names[start : start + 150], [generator.choice(["0", "100755"])])  # run-length words
        update_entries(generator.sample(names, 30), ["0", "100644", "100755"])
        expected_names = git(root, "ls-files").split()
        git(root, "update-index", "--skip-worktree", generator.choice(expected_names))
        index = read_index(f"{root}/.git/index", HASH_BYTES[hash_name])
        assert b"link" in (root / ".git/index").read_bytes()
        assert format_entries(index) == git(root, "ls-files", "--stage", "-t")
        tracked = find_repository_at(str(root)).get_tracked_paths()
        assert [name for name in names if tracked.contains_path(name, is_directory=False)] == expected_names

    (root / ".git/index").write_bytes(index.encode())
    assert git(root, "ls-files", "--stage", "-t") == format_entries(index)


def test_sparse_index_round_trips(root):
    create_files(root, {"inside/a": "a", "outside/b": "b"})
    for command in ("init", "add .", "commit -m first", "sparse-checkout set --sparse-index inside"):
        git(root, *command.split())
    index = read_index(f"{root}/.git/index", 20)
    assert [name for name, _ in index.entries] == [b"inside/a", b"outside/"]
    assert find_repository_at(str(root)).get_tracked_paths().contains_path("outside", is_directory=True)
    (root / ".git/index").write_bytes(index.encode())
    assert (git(root, "ls-files"), git(root, "status", "--porcelain")) == ("inside/a\noutside/b\n", "")


@pytest.mark.parametrize("repository_format", FORMATS)
def test_committed_key_is_visible_and_untracked_key_is_hidden(root, monkeypatch, repository_format):
    use_current_git(monkeypatch, repository_format)
    create_files(root, {"test.pem": "public"})
    for command in ("init", "add .", "commit -m first", "update-index --split-index"):
        git(root, *command.split())
    create_files(root, {"other.pem": "secret"})
    rules = PathRules().anchor_to([str(root)])
    assert [rules.is_hidden(f"{root}/{name}", False) for name in ("test.pem", "other.pem")] == [False, True]


def test_corrupt_split_index_raises_only_value_error(root):
    create_files(root, *"abc")
    for command in ("init", "add a b", "update-index --split-index", "rm --cached a", "add c"):
        git(root, *command.split())
    generator, data, parsed_count = random.Random(1), (root / ".git/index").read_bytes(), 0
    for _ in range(2000):
        with contextlib.suppress(ValueError):
            index = parse_index(corrupt_bytes(generator, data), 20, refs.make_reader(f"{root}/.git"))
            assert len(index.entries) <= 4
            parsed_count += 1
    assert 0 < parsed_count < 2000


def list_refs(root):
    lines = git(
        root, "for-each-ref", "--format=%(refname) %(if)%(symref)%(then)%(symref)%(else)%(objectname)%(end)"
    )
    return dict(line.split() for line in lines.splitlines()) | {
        "HEAD": git(root, "symbolic-ref", "HEAD").strip()
    }


@pytest.mark.parametrize(("hash_name", "block_size"), [("sha1", "4096"), ("sha256", "4096"), ("sha1", "300")])
def test_reftable_matches_git_after_random_updates(root, hash_name, block_size):
    generator, read_file = random.Random(hash_name + block_size), refs.make_reader(f"{root}/.git")
    git(root, "init", "-b", "main", "--ref-format=reftable", f"--object-format={hash_name}")
    git(root, "config", "reftable.blockSize", block_size)
    for message in "abc":
        git(root, "commit", "--allow-empty", "-m", message)
    git(root, "tag", "-m", "annotated", "v1")
    git(root, "symbolic-ref", "refs/remotes/origin/HEAD", "refs/heads/main")
    commits = git(root, "rev-list", "HEAD").split()
    for step in range(8):
        names = [f"refs/heads/topic/{number}" for number in generator.sample(range(300), 200 >> step)]
        lines = (
            generator.choice([f"delete {name}\n", *(f"update {name} {commit}\n" for commit in commits)])
            for name in names
        )
        pipe_to_git(root, lines, "update-ref", "--stdin")
        git(root, "reset", "--soft", commits[step % 3])
        git(root, *generator.choice([["pack-refs"], ["reflog", "delete", "HEAD@{1}"], ["status"]]))
        assert refs.read_all_refs(find_repository_at(str(root))) == list_refs(root)
        reflog = [commit for commit, _ in refs.read_reflog(read_file, "HEAD")]
        assert reflog[::-1] == git(root, "reflog", "--format=%H").split()

    expected = list_refs(root), git(root, "reflog", "--all")
    stack = reftable.read_stack(read_file, with_logs=True)
    name, content = reftable.encode_table(stack)
    (root / ".git/reftable" / name).write_bytes(content)
    (root / ".git" / reftable.TABLE_LIST).write_text(f"{name}\n")
    assert reftable.read_stack(read_file, with_logs=True) == stack
    assert (list_refs(root), git(root, "reflog", "--all")) == expected
    git(root, "commit", "--allow-empty", "-m", "last")
    git(root, "gc")
    git(root, "fsck")
    assert git(root, "reflog", "-1", "--format=%s") == "last\n"


def test_corrupt_or_oversized_reftable_raises_only_value_error(root):
    for command in ("init --ref-format=reftable", "commit --allow-empty -m first", "pack-refs"):
        git(root, *command.split())
    table = next(root.glob(".git/reftable/*.ref")).read_bytes()

    def read_stack(content, table_list=b"a\n", **options):
        files = {reftable.TABLE_LIST: table_list, "reftable/a": content}
        return reftable.read_stack(files.__getitem__, with_logs=True, **options)

    generator, parsed_count = random.Random(1), 0
    for _ in range(2000):
        with contextlib.suppress(ValueError):
            assert len(read_stack(corrupt_bytes(generator, table)).get_refs()) < 10
            parsed_count += 1
    assert 0 < parsed_count < 2000
    assert "HEAD" in read_stack(table, max_bytes=10_000).get_refs()
    with pytest.raises(ValueError, match="size limit"):
        read_stack(table, b"a\n" * 100, max_bytes=10_000)
    with pytest.raises(ValueError, match="file names"):
        read_stack(table, b"../a\n")
