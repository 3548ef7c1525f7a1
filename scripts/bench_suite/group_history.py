"""The history, compared with shadow git (`git add -A; git write-tree`) as in opencode and Cline."""

import contextlib
import itertools
import os
import resource
import shutil
import sys
import time

import peers

from acp_server.fs import PathRules
from acp_server.fs.history import History
from bench_suite import inputs
from bench_suite.measure import (
    BYTES,
    MB,
    SECONDS,
    SINGLE_SAMPLE,
    BenchmarkCase,
    PerformanceTarget,
    Sampling,
    check_equal,
)
from bench_suite.run_context import ACP_SERVER, get_or_start, run_command

REQUIRED_PEERS = (
    "vibe",
    "claude-agent-acp",
    "claude-code-acp",
    "qwen-sdk",
    "server-filesystem",
    "acpx",
    "qwen",
    "acp-sdk",
    "kimi",
    "gemini",
    "srt",
    "codex-acp",
)
SHADOW_GIT_LABEL = "shadow git"
SLOW_SAMPLING = Sampling(2, 1, warmup_rounds=0)

_MAX_FILE_BYTES = 4 * MB  # excludes the peers' binaries, which are atypical of a project
_DELETED_FILE_COUNT = 10_000
_edit_counter = itertools.count()


def define_source_tree(count):
    """Define a tree of `count` files from installed peers, omitting names that cause exclusions."""

    def iter_source_files():
        for peer in REQUIRED_PEERS:
            for directory, subdirectories, names in os.walk(peers.get_install_directory(peer)):
                subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
                for name in sorted(
                    set(names) - {".gitignore", ".gitattributes", "pyvenv.cfg", "CACHEDIR.TAG"}
                ):
                    if (
                        not os.path.islink(file := f"{directory}/{name}")
                        and os.path.getsize(file) <= _MAX_FILE_BYTES
                    ):
                        yield file

    def create(path):
        for file in itertools.islice(iter_source_files(), count):
            destination = path / os.path.relpath(file, peers.CACHE).replace("node_modules", "packages")
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, destination)

    return inputs.BenchmarkInput(f"sources-{count}", create)


class HistoryBackend(contextlib.AbstractContextManager):
    def __init__(self, context, root, watch=True):
        self.context, self.root, self.store = context, root, context.make_temporary_path()
        rules, history_directory = PathRules(hide_secrets=True), self.store / "acp-server/history"
        self.history = History(root, rules=rules, stores_directory=history_directory, watch=watch)

    def __exit__(self, *_):
        self.history.close()

    def take_initial_snapshot(self):
        self.history.prepare()

    def run_turn(self, workload):
        turn = self.history.begin()
        changed_count = workload()
        check_equal(self.history.end(turn).summary.files, changed_count, "changed file count")

    def undo(self):
        run_command(self.context, ACP_SERVER, "undo", cwd=self.root, XDG_STATE_HOME=str(self.store))


class UnwatchedHistoryBackend(HistoryBackend):
    def __init__(self, context, root):
        super().__init__(context, root, watch=False)


class ShadowGitBackend(contextlib.AbstractContextManager):
    def __init__(self, context, root):
        self.context, self.root, self.store = context, root, context.make_temporary_path()

    def __exit__(self, *_):
        pass

    def run_git(self, *arguments):
        return run_command(
            self.context,
            "git",
            *arguments,
            cwd=self.root,
            GIT_DIR=str(self.store),
            GIT_WORK_TREE=str(self.root),
        )

    def take_snapshot(self):
        self.run_git("add", "-A")
        return self.run_git("write-tree")

    def take_initial_snapshot(self):
        self.run_git("init", "--quiet", "--template=")
        self.take_snapshot()

    def run_turn(self, workload):
        self.before = self.take_snapshot()
        workload()
        check_equal(self.take_snapshot() == self.before, False, "tree hash is unchanged")

    def undo(self):
        self.run_git("checkout", self.before, "--", ".")


def measure_cpu_seconds(workload):
    def get_cpu_seconds():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    started = get_cpu_seconds()
    workload()
    return get_cpu_seconds() - started


@contextlib.contextmanager
def open_backend(context, backend_class, count):
    """Yield a `backend_class` instance that has taken its initial snapshot, and the tree's files."""
    root = define_source_tree(count).materialize(context)
    with backend_class(context, root) as backend:
        backend.take_initial_snapshot()
        yield backend, sorted(path for path in root.rglob("*") if path.is_file())


def make_snapshot_sampler(backend_class, count):
    def take_sample(context):
        root = define_source_tree(count).materialize(context)
        for file in filter(os.path.isfile, root.rglob("*")):
            file.read_bytes()  # warm the page cache for both backends
        with backend_class(context, root) as backend:
            seconds = measure_cpu_seconds(backend.take_initial_snapshot)
        shutil.rmtree(backend.store)
        return seconds

    return take_sample


def make_disk_usage_sampler(backend_class, count):
    def take_sample(context):
        # Holds only the initial snapshot so far.
        backend, _ = get_or_start(context, open_backend, backend_class, count)
        return sum(path.lstat().st_blocks * 512 for path in backend.store.rglob("*"))

    return take_sample


def make_turn_sampler(backend_class, count):
    def take_sample(context):
        backend, files = get_or_start(context, open_backend, backend_class, count)

        def edit_files():
            for file in files[:: len(files) // 3 + 1]:
                with file.open("a") as stream:
                    stream.write(f"// edit {next(_edit_counter)}\n")
            return 3

        return measure_cpu_seconds(lambda: backend.run_turn(edit_files))

    return take_sample


def make_undo_sampler(backend_class, count):
    def take_sample(context):
        backend, files = get_or_start(context, open_backend, backend_class, count)
        deleted_files = files[:_DELETED_FILE_COUNT]
        sizes = [file.stat().st_size for file in deleted_files]
        backend.run_turn(lambda: len([file.unlink() for file in deleted_files]))
        os.sync()
        started = time.perf_counter()
        backend.undo()
        seconds = time.perf_counter() - started
        check_equal([file.stat().st_size for file in deleted_files], sizes, "file sizes")
        os.sync()
        return seconds

    return take_sample


def measure_memory(context):
    code = """
import sys; from acp_server.fs.history import History
history = History(".", stores_directory=sys.argv[1])
turn = history.begin(); assert not turn.failure; history.end(turn)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])"""
    root = inputs.define_repository(500_000).materialize(context)
    return 1024 * int(
        run_command(context, sys.executable, "-c", code, context.make_temporary_path(), cwd=root)
    )


def make_shadow_comparison(
    name, title, make_sampler, count, target, sampling, unit=SECONDS, subject_class=HistoryBackend
):
    title = f"{title}, {count:,} files"
    return BenchmarkCase(
        name,
        title,
        unit,
        make_sampler(subject_class, count),
        make_sampler(ShadowGitBackend, count),
        SHADOW_GIT_LABEL,
        target,
        sampling,
    )


CASES = [
    make_shadow_comparison(
        "first",
        "The first record, CPU",
        make_snapshot_sampler,
        40_000,
        PerformanceTarget("speedup", 3),
        SINGLE_SAMPLE,
    ),
    make_shadow_comparison(
        "space",
        "Its size on disk",
        make_disk_usage_sampler,
        40_000,
        PerformanceTarget("ratio", 1),
        SINGLE_SAMPLE,
        BYTES,
    ),
    make_shadow_comparison(
        "turn",
        "A turn that edits 3, CPU",
        make_turn_sampler,
        40_000,
        PerformanceTarget("speedup", 10),
        Sampling(5, 3),
    ),
    make_shadow_comparison(
        "scan",
        "The same with no watcher",
        make_turn_sampler,
        40_000,
        PerformanceTarget(),
        Sampling(5, 2),
        subject_class=UnwatchedHistoryBackend,
    ),
    make_shadow_comparison(
        "undo",
        f"Undo of {_DELETED_FILE_COUNT:,} deleted",
        make_undo_sampler,
        40_000,
        PerformanceTarget("speedup", 1),
        SLOW_SAMPLING,
    ),
    make_shadow_comparison(
        "first-small",
        "The first record, CPU",
        make_snapshot_sampler,
        500,
        PerformanceTarget("speedup", 3),
        Sampling(5, 2),
    ),
    make_shadow_comparison(
        "turn-small", "A turn that edits 3, CPU", make_turn_sampler, 500, PerformanceTarget(), Sampling(11, 3)
    ),
    BenchmarkCase(
        "memory",
        "Peak memory, 500,000 files",
        BYTES,
        measure_memory,
        target=PerformanceTarget("absolute", 150 * MB),
        sampling=SINGLE_SAMPLE,
    ),
]
