import contextlib
import shutil

import pytest
from serve.clients import TOKEN
from serve.daemons import DaemonProcess, WorkspaceDriver, serve_on_uvicorn

from acp_server.serve import Access, App, Limits
from acp_server.settings import Settings
from support.agents import AgentListener
from support.peers import Server

ERROR_KINDS_BY_STATUS = {
    400: ["parse_error", "path_outside_workspace", "symlink_escape"],
    403: ["permission_denied", "untrusted_workspace"],
    404: ["path_not_found"],
    409: ["hash_mismatch", "file_already_exists"],
    413: ["file_too_large"],
    422: ["binary_file", "text_not_found", "ambiguous_text_match"],
}
ROUTES = {"read": "/file", "read_bytes": "/file/bytes", "write": "/file/write", "edit": "/file/edit"}


@pytest.fixture(scope="package")
def shared_daemon(tmp_path_factory):
    """One daemon for all tests that need no options, with its `agent_listener` and `root` as attributes."""
    root = tmp_path_factory.mktemp("primary").resolve()
    with (
        contextlib.closing(AgentListener()) as agent_listener,
        contextlib.closing(DaemonProcess(*agent_listener.arguments, cwd=root)) as daemon,
    ):
        daemon.agent_listener, daemon.root = agent_listener, root
        yield daemon
        assert "Traceback" not in daemon.server.stderr


@pytest.fixture(scope="package")
def endpoint(shared_daemon):
    with contextlib.closing(Server(cwd=shared_daemon.root)) as server:
        yield server


@pytest.fixture
def shared_root(shared_daemon):
    """The workspace of the shared daemon and endpoint, emptied."""
    for path in shared_daemon.root.iterdir():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    return shared_daemon.root


@pytest.fixture
def call_http(shared_daemon):
    """Run a file operation over HTTP. Returns the response, or the `errorKind` on failure."""

    def run(name, **params):
        send = shared_daemon.post if name in ("write", "edit") else shared_daemon.get
        response = send(ROUTES.get(name, f"/{name}"), **params)
        if response.status >= 400:
            assert response.status_and_code[1] in ERROR_KINDS_BY_STATUS.get(response.status, ()), response
            return response["errorKind"]
        assert response.status == (201 if response.get("created") else 200)
        return response

    return run


@pytest.fixture
def call_stdio(endpoint):
    def run(name, **params):
        response = endpoint.call(f"_workspace/{name}", **params)
        if "result" in response:
            return response["result"]
        error = response["error"]
        return "parse_error" if error["code"] == -32602 else error["data"]["errorKind"]

    return run


@pytest.fixture(params=["call_http", "call_stdio"])
def call_operation(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def serve(root, cleanup):
    """Start a daemon in `root`, with these arguments."""
    return lambda *arguments, **kwargs: cleanup.enter_context(
        contextlib.closing(DaemonProcess(*arguments, **{"cwd": root} | kwargs))
    )


@pytest.fixture
def make_workspace_driver(agent_listener, cleanup):
    return lambda client, cwd: cleanup.enter_context(
        contextlib.closing(WorkspaceDriver(client, agent_listener, cwd))
    )


@pytest.fixture
def serve_agent(serve, make_workspace_driver, agent_listener, root):
    """Start a daemon with the given options and a fake agent. Returns the `WorkspaceDriver` for `root`."""
    return lambda *options, **kwargs: make_workspace_driver(
        serve(*options, *agent_listener.arguments, **kwargs), root
    )


@pytest.fixture
def start_embedded(root, agent_listener, make_workspace_driver, cleanup):
    """Run the app in-process with the given limits. Returns the `WorkspaceDriver` for `root`."""

    def run(agent=agent_listener.command, **limits):
        settings = Settings(workspaces=[str(root)], trusted=True, sandbox=False, history=False)
        app = App(settings, Access(TOKEN), agent=agent, limits=Limits(**limits))
        return make_workspace_driver(cleanup.enter_context(serve_on_uvicorn(app)), root)

    return run


@pytest.fixture
def driver(shared_daemon, root):
    """A driver for `root`, registered as a workspace of the shared daemon."""
    added = shared_daemon.post("/workspaces", cwd=str(root))
    with contextlib.closing(WorkspaceDriver(shared_daemon, shared_daemon.agent_listener, root)) as driver:
        driver.url = f"/workspaces/{added['id']}"
        yield driver
    shared_daemon.delete(driver.url, force=True)


@pytest.fixture
def session(driver):
    return driver.open()
