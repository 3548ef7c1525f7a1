"""An HTTP client that can leave a request pending while the test acts as the agent."""

import hashlib
import http.client
import json
import socket
import urllib.parse

from support.peers import TIMEOUT_SECONDS

TOKEN = "a-token-for-these-tests"


class HttpResponse(dict):
    """A JSON body, with its `status` and `headers`."""

    def __init__(self, response):
        self.status, self.headers, self.raw = response.status, response.headers, response.read()
        is_json = self.raw and self.headers.get_content_subtype() == "json"
        super().__init__(json.loads(self.raw) if is_json else {})

    @property
    def status_and_code(self):
        """The status and `code` of an error response. A file error has no `code`, so `errorKind` is used."""
        assert self["error"] and self["errorKind"] and self["status"] == self.status, self
        return self.status, self.get("code", self["errorKind"])


class _AutoClosingConnection(http.client.HTTPConnection):
    def __del__(self):
        self.close()  # some tests never read the response


class PendingHttpRequest:
    """A request whose response has not been read yet."""

    def __init__(self, connection):
        self.connection = connection

    def read_response(self):
        try:
            return HttpResponse(self.connection.getresponse())
        finally:
            self.connection.close()


class DaemonHttpClient:
    def __init__(self, port, token=TOKEN, prefix=""):
        self.port, self.token, self.prefix = port, token, prefix

    def start_request(self, method, route, body=None, headers=None):
        """Send a request. `body` is bytes, an iterator of chunks, or a dict. None headers are omitted."""
        headers = {"Authorization": self.token and f"Bearer {self.token}"} | (headers or {})
        connection = _AutoClosingConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        connection.request(
            method,
            self.prefix + route,
            json.dumps(body) if isinstance(body, dict) else body,
            {name: value for name, value in headers.items() if value is not None},
        )
        return PendingHttpRequest(connection)

    def call(self, *request, **options):
        return self.start_request(*request, **options).read_response()

    def get(self, route, headers=None, **query):
        query = {name: str(value).lower() if type(value) is bool else value for name, value in query.items()}
        encoded = urllib.parse.urlencode(query, errors="surrogateescape")
        return self.call("GET", f"{route}?{encoded}", headers=headers)

    def post(self, route, headers=None, **body):
        return self.call("POST", route, body, headers)

    def delete(self, route, headers=None, **body):
        return self.call("DELETE", route, body or None, headers)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class SseClient:
    """A server-sent event stream that reads only on demand."""

    def __init__(self, pending):
        self._connection = pending.connection
        self._response = self._connection.getresponse()
        self.headers = self._response.headers
        assert self._response.status == 200, self._response.read()
        assert self.read_frame() == [b"retry: 3000"]

    def read_frame(self):
        """Return the lines up to the next blank line, or None at the end of the stream."""
        lines = []
        while (line := self._response.readline()) != b"\n":
            if not line:
                assert not lines, "the stream ended inside a frame"
                return None
            assert b"\r" not in line, "a CR ends a line too"
            lines.append(line[:-1])
        return lines

    def __iter__(self):
        return self

    def __next__(self):
        lines = self.read_frame()
        if lines is None:
            raise StopIteration
        if lines[0].startswith(b":"):
            return next(self)
        fields = dict(line.decode().split(": ", 1) for line in lines)
        event = json.loads(fields.pop("data"))
        assert fields == {"event": event["type"]} | ({"id": str(event["id"])} if "id" in event else {})
        assert event["v"] == 1
        return event

    def expect(self, event_type):
        """Assert that the next event has `event_type`, and return its data."""
        event = next(self)
        assert event["type"] == event_type, event
        return event["data"]

    def read_until(self, event_type):
        """Return the events up to and including the first with `event_type`."""
        events = [next(self)]
        while events[-1]["type"] != event_type:
            events.append(next(self))
        return events

    def close(self):
        self._response.close()
        self._connection.close()


def compute_hash(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def get_event_types(events):
    return [event["type"] for event in events]
