"""A test that uses the `net` fixture runs in a child process, in an isolated network namespace."""

import functools
import inspect
import multiprocessing
import traceback
import warnings

import pytest

from support.gated import ProxiedHost
from support.networks import Network

TEST_TIMEOUT_SECONDS = 90


@pytest.fixture
def net(tmp_path, cleanup):
    return Network(tmp_path / "net")


@pytest.fixture
def host_factory(net, start, root):
    return functools.partial(ProxiedHost, start, root)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "net" not in pyfuncitem.funcargs:
        return None
    test_function = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test_function).parameters}
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run_test():
        try:
            with pyfuncitem.funcargs["net"], pyfuncitem.funcargs["cleanup"]:
                test_function(**arguments)
            sender.send(None)
        except BaseException:
            sender.send(traceback.format_exc())

    child = multiprocessing.get_context("fork").Process(target=run_test)
    with warnings.catch_warnings():  # the only other thread is xdist's, and the child does not use its locks
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        child.start()
    sender.close()
    try:
        failure = receiver.recv() if receiver.poll(TEST_TIMEOUT_SECONDS) else "The test timed out."
    finally:
        child.kill()
        child.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
