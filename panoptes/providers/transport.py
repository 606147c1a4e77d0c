"""The SDKs' HTTP, on connections of our own.

It takes far less CPU than their own stack, follows no redirect, and knows of each failure
whether the whole request had gone out, which decides whether the call may have been billed.
"""

import socket
import ssl
import time
from collections import deque
from contextlib import closing, suppress
from typing import Any

import httpx2

from panoptes.providers.dialing import CONNECT_S, Dialer
from panoptes.providers.replies import Reply

_SEND_S = 600.0
_IDLE_S = 4.0  # uvicorn, Node and llama.cpp close an idle connection after 5 s
_MAX_ERROR_BYTES = 1 << 16


class Http(httpx2.Client):
    """What an SDK takes as its `http_client`, for one server.

    It raises `ConnectError` or `WriteError` only where the server cannot have had the request.
    """

    def __init__(self, origin: str) -> None:
        super().__init__(transport=httpx2.BaseTransport(), trust_env=False)
        self._origin = httpx2.URL(origin)
        self._dialer = Dialer(origin)
        self._idle: deque[tuple[socket.socket, float]] = deque()  # safe on threads

    def build_request(  # type: ignore[override]
        self, *, timeout: float | httpx2.Timeout, **parts: Any
    ) -> httpx2.Request:
        """Without the merging of default headers and cookies, which is a sixth of a call's CPU."""
        read_s = timeout.read if isinstance(timeout, httpx2.Timeout) else timeout
        parts["extensions"] = {"timeout": {"read": read_s}}
        return httpx2.Request(**parts)

    def send(self, request: httpx2.Request, *, stream: bool = False, **_: Any) -> httpx2.Response:
        url, home = request.url, self._origin
        if (url.scheme, url.host, url.port) != (home.scheme, home.host, home.port):
            raise httpx2.ConnectError(f"it pointed to {url.host}, which must not see the key")
        message = self._message(request)
        link = self._kept() or self._dialer.dial()
        reply = Reply(link, self._keep)
        try:
            _exchange(link, message, reply, request.extensions["timeout"]["read"])
        except BaseException:
            reply.close()
            raise
        status, headers = reply.status, reply.headers
        if status >= 300:
            return httpx2.Response(status, headers=headers, content=_start(reply), request=request)
        response = httpx2.Response(status, headers=headers, stream=reply, request=request)
        if not stream:
            with closing(reply):
                response.read()
        return response

    def _message(self, request: httpx2.Request) -> bytes:
        body = request.read()
        headers = {name.lower(): value for name, value in request.headers.raw}
        headers.update(self._dialer.headers)
        headers[b"accept-encoding"] = b"gzip"
        if headers.pop(b"transfer-encoding", None):  # we have the whole of it
            headers[b"content-length"] = b"%d" % len(body)
        target = self._dialer.target_prefix + request.url.raw_path
        lines = [b"%b %b HTTP/1.1" % (request.method.encode(), target)]
        head = b"\r\n".join(lines + list(map(b": ".join, headers.items())))
        if not head.count(b"\r") == head.count(b"\n") == len(headers):
            raise httpx2.ConnectError("one of the request's headers holds a line break")
        return b"%b\r\n\r\n%b" % (head, body)

    def _keep(self, link: socket.socket) -> None:
        self._idle.append((link, time.monotonic()))

    def _kept(self) -> socket.socket | None:
        """The open connection that has waited the longest, so that all stay in use."""
        with suppress(IndexError):
            while True:
                link, since = self._idle.popleft()
                # A server that closes just as we send looks like a lost reply, so we close first.
                if time.monotonic() - since < _IDLE_S and _is_silent(link):
                    return link
                link.close()
        return None


def _is_silent(link: socket.socket) -> bool:
    """Whether the server has neither closed an idle connection nor said anything on it."""
    try:
        link.settimeout(0)
        link.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
    return False


def _exchange(link: socket.socket, message: bytes, reply: Reply, read_s: float | None) -> None:
    """Send the request, and read as far as the reply's body."""
    cut_off = None
    try:
        link.settimeout(_SEND_S)
        link.sendall(message)
    except TimeoutError as error:
        raise httpx2.WriteError("timed out") from error
    except OSError as error:
        cut_off = error  # there may still be a reply, such as a 413
    try:
        link.settimeout(read_s)
        reply.read_head()
    except httpx2.TransportError:
        if cut_off:
            raise httpx2.WriteError(str(cut_off)) from cut_off
        raise


def _start(reply: Reply) -> bytes:
    """As much of an error's body as is worth reading. Its status stands even without it."""
    content, deadline = b"", time.monotonic() + CONNECT_S
    with closing(reply), suppress(httpx2.TransportError):
        for chunk in reply:
            content += chunk
            if len(content) > _MAX_ERROR_BYTES or time.monotonic() > deadline:
                break
    return content
