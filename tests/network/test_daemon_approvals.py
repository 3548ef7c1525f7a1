"""The gateway under the daemon's defaults: HTTP clients decide approvals and get denials as events."""

import contextlib

from serve.clients import SseClient
from serve.daemons import DaemonProcess, build_selected_outcome, build_text_block, get_message_texts

from support.gated import build_agent_command


def test_http_clients_approve_or_deny_host(net, root, cleanup):
    net.serve_http(80, {"a": "from the web"})
    daemon = cleanup.enter_context(contextlib.closing(DaemonProcess("--", *build_agent_command(), cwd=root)))
    url = f"/session/{daemon.post('/session')['sessionId']}"
    events = cleanup.enter_context(
        contextlib.closing(SseClient(daemon.start_request("GET", f"{url}/events")))
    )

    def fetch_with_decision(option_id):
        daemon.post(f"{url}/prompt", prompt=[build_text_block("curl -sSf --max-time 20 -o page a.test/a")])
        request = events.read_until("permission_request")[-1]["data"]
        assert "a.test:80" in request["toolCall"]["title"]
        daemon.post(f"{url}/permission/{request['requestId']}", outcome=build_selected_outcome(option_id))
        return "".join(
            get_message_texts(
                event
                for event in events.read_until("turn_complete")
                if "content" in event["data"].get("update", {})
            )
        )

    assert "/allow a.test" in fetch_with_decision("reject_once") and not (root / "page").exists()
    assert "/undo" in fetch_with_decision("allow_once") and (root / "page").read_text() == "from the web"
