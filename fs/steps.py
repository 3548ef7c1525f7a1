"""Operations as generators, so that one thread can run a batch of writes in lockstep.

Each yielded value tells the runner how to continue:

    `BATCHED`: the next step is cheaper if the batch's other writes run theirs at the same time
    `DEDICATED_THREAD`: the next step may block or be slow, so it should run in its own thread
    a callable: cleanup that the runner must call, but may defer until it has delivered the result
"""

import enum
import functools
from collections.abc import Callable, Generator


class StepMode(enum.Enum):
    BATCHED = enum.auto()
    DEDICATED_THREAD = enum.auto()


type CleanupCallback = Callable[[], None]
type Steps[T] = Generator[StepMode | CleanupCallback, None, T]


def run_steps[T](steps: Steps[T]) -> T:
    """Run `steps` to completion in the current thread, and return its result."""
    try:
        while True:
            if callable(step := next(steps)):
                step()
    except StopIteration as stop:
        result: T = stop.value
        return result


def make_blocking[**P, T](generator_function: Callable[P, Steps[T]]) -> Callable[P, T]:
    """Wrap `generator_function` in a function that runs its steps to completion."""

    @functools.wraps(generator_function, assigned=("__module__", "__doc__"))
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_steps(generator_function(*args, **kwargs))

    return run
