import pytest


@pytest.fixture
def server(start, unlock_directory):
    return start()


def send_write(server, path, content):
    return server.send_request("fs/write_text_file", sessionId="s", path=str(path), content=content)


def send_read(server, path):
    return server.send_request("fs/read_text_file", sessionId="s", path=str(path))


def receive_results(server, request_ids):
    responses = {response["id"]: response for response in (server.receive() for _ in request_ids)}
    return [responses[request_id].get("result") for request_id in request_ids]


def test_requests_for_equivalent_paths_run_in_order(server, root, unlock_directory):
    (root / "directory_link").symlink_to("slow")
    (root / "alias").symlink_to("slow/new/file")
    equivalent_paths = [
        "slow/new/file",
        root / "slow/new/file",
        "directory_link/new/file",
        "slow/../slow/./new//file",
    ]
    request_ids, expected = [], []
    for index, path in enumerate(equivalent_paths * 3):
        request_ids += [send_write(server, path, str(index)), send_read(server, "alias")]
        expected += [{}, {"content": str(index)}]
    server.call("initialize", protocolVersion=1)
    unlock_directory()
    assert receive_results(server, request_ids) == expected


def test_blocked_writes_do_not_delay_other_files(server, root, unlock_directory):
    blocked_ids = [send_write(server, f"slow/{index}", "new") for index in range(20)]
    assert server.write("other", "text")["result"] == {}
    assert server.read("slow/file")["result"] == {"content": "old"}
    unlock_directory()
    assert receive_results(server, blocked_ids) == [{}] * 20


def test_cancelled_request_has_no_effect_and_preserves_order(server, root, unlock_directory):
    first_id, cancelled_id = (
        send_write(server, "slow/file", "first"),
        send_write(server, "slow/file", "second"),
    )
    read_id = send_read(server, "slow/file")
    server.notify("$/cancel_request", requestId=cancelled_id)
    response = server.receive()
    assert (response["id"], response["error"]["code"]) == (cancelled_id, -32800)
    unlock_directory()
    assert receive_results(server, [first_id, read_id]) == [{}, {"content": "first"}]
    assert (server.finish(), server.receive_line(), server.stderr) == (0, None, "")
    assert (root / "slow/file").read_text() == "first"


def test_cancelled_write_response_matches_file_content(server, root, unlock_directory):
    write_id = send_write(server, "slow/file", "new")
    server.call("initialize", protocolVersion=1)
    server.notify("$/cancel_request", requestId=write_id)
    marker_id = server.send_request("initialize", protocolVersion=1)
    responses = [server.receive()]
    unlock_directory()
    responses.append(server.receive())
    [response] = [response for response in responses if response["id"] != marker_id]
    assert (server.finish(), server.receive_line()) == (0, None)
    assert (root / "slow/file").read_text() == ("new" if "result" in response else "old")
