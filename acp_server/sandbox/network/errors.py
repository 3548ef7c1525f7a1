"""The errors that the proxy reports to its clients as HTTP responses."""


class ProxyError(Exception):
    """A connection failure. The reason goes in the HTTP status line, since most tools print only that."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status

    def encode_response(self) -> bytes:
        # The reason may quote the OS or an upstream proxy, so sanitize it against header injection.
        text = "acp-server: " + "".join(char if " " <= char <= "~" else "?" for char in str(self)[:1000])
        headers = f"Content-Type: text/plain\r\nContent-Length: {len(text) + 1}\r\nConnection: close"
        return f"HTTP/1.1 {self.status} {text}\r\n{headers}\r\n\r\n{text}\n".encode()


class UpstreamProxyError(ProxyError):
    """The user's upstream proxy is unusable, and only the user can fix it."""

    def __init__(self, reason: str) -> None:
        super().__init__(502, reason)


class ConnectionDeniedError(ProxyError):
    def __init__(self, reason: str) -> None:
        super().__init__(403, reason)
