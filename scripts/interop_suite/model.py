"""A mock model API on loopback that issues scripted tool calls in order and records their results."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from interop_suite.dialects import ScriptedToolCall
from interop_suite.machine import MODEL_HOST


class ScriptedModel(ThreadingHTTPServer):
    """Each `queue_*` method appends a tool call to the script, and returns it for `get_result`."""

    def __init__(self, dialect, tls_context=None):
        super().__init__(("127.0.0.1", 0), _ModelRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        if tls_context:
            self.socket = tls_context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
            self.url = f"https://{MODEL_HOST}:{self.server_port}"
        self.dialect = dialect
        self.script = []
        self.results = {}
        self.result_callbacks = {}  # call ID -> callback to run on its result, before the next call
        self.request_bodies = ""  # concatenated, to assert that no secret was sent
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def queue_read(self, path):
        return self.queue_call(*self.dialect.read(str(path)))

    def queue_write(self, path, content):
        return self.queue_call(*self.dialect.write(str(path), content))

    def queue_edit(self, path, old_text, new_text):
        return self.queue_call(*self.dialect.edit(str(path), old_text, new_text))

    def queue_shell(self, command):
        return self.queue_call(*self.dialect.shell(command))

    def queue_call(self, name, arguments):
        self.script.append(ScriptedToolCall(f"call_{len(self.script)}", name, arguments))
        return self.script[-1]

    def get_result(self, call):
        """Return the result that the agent reported for `call`, as JSON text."""
        assert call.id in self.results, f"the agent sent no result for {call}"
        return self.results[call.id]

    def build_response(self, request):
        # The number of results in the request is the script index, so a retry gets the same response.
        results = self.dialect.api.get_tool_results(request)
        for call, result in zip(self.script, results, strict=False):
            if call.id not in self.results:
                self.results[call.id] = json.dumps(result, ensure_ascii=False)
                print(f"model: {call.name} returned {self.results[call.id]:.600}")
                self.result_callbacks.get(call.id, lambda: None)()
        # Requests without tools are auxiliary, such as title generation.
        remaining = self.script[len(results) :] if request.get("tools") else []
        return self.dialect.api.format_stream(
            remaining[0].resolve_name(request["tools"]) if remaining else None
        )


class _ModelRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.request_bodies += body
        if not urlsplit(self.path).path.endswith(self.server.dialect.api.route):
            self.send_error(404)
            return
        response = self.server.build_response(json.loads(body)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)

    def log_message(self, *_):
        pass
