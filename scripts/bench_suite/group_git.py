"""Git inside the sandbox, compared with git outside it."""

import subprocess

from bench_suite.measure import SECONDS, BenchmarkCase, PerformanceTarget, Sampling
from bench_suite.run_context import ACP_SERVER, run_command

REQUIRED_PEERS = ()
ITERATIONS = 20

# The script records its own timestamps to exclude sandbox startup.
_SCRIPT = """
export GIT_AUTHOR_NAME=A GIT_AUTHOR_EMAIL=a@example.com GIT_COMMITTER_NAME=A GIT_COMMITTER_EMAIL=a@example.com
date +%s%N
for n in $(seq {iterations}); do {step}; done
date +%s%N
"""


def make_sampler(step, *wrapper):
    def take_sample(context):
        subprocess.run(["git", "init", "--quiet", directory := context.make_temporary_path()], check=True)
        script = _SCRIPT.format(iterations=ITERATIONS, step=step)
        started, ended = map(int, run_command(context, *wrapper, "sh", "-ec", script, cwd=directory).split())
        return (ended - started) / 1e9 / ITERATIONS

    return take_sample


def make_case(name, title, step):
    sandboxed = make_sampler(step, ACP_SERVER, "run", "--no-history", "--")
    return BenchmarkCase(
        name,
        title,
        SECONDS,
        sandboxed,
        make_sampler(step),
        "no sandbox",
        PerformanceTarget("overhead", 0.01),
        Sampling(5, 2),
    )


CASES = [
    make_case(
        "commit",
        "`git add`, `commit` and `status`",
        "echo $n > a; git add a; git commit -qm $n; git status -s",
    ),
    make_case("config", "A setting that is carried back", "git config branch.b$n.remote origin"),
]
