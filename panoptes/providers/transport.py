"""The HTTP client under the SDKs: httpcore's connections, with three guarantees of our own.

A request goes to one origin only, so no redirect takes a key elsewhere. A failure says whether
the whole request had gone out, which decides whether it may have been billed. And a time limit
holds for a request as a whole, however slowly the server sends.
"""

import socket
import ssl
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ipaddress import ip_address, ip_network
from time import monotonic
from typing import Any
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import certifi
import httpcore2
import httpx2

from panoptes.core.errors import InputError

CONNECT_S = 5.0
_IDLE_S = 4.0  # uvicorn, Node and llama.cpp close an idle connection after 5 s
_MIN_GRACE_S, _MAX_GRACE_S = 0.25, 5.0
_WRITE_BYTES = 1 << 16
_MAX_ERROR_BYTES = 1 << 16
_FAILURES = (
    httpcore2.NetworkError,
    httpcore2.TimeoutException,
    httpcore2.ProtocolError,
    httpcore2.ProxyError,
)
# Probes keep a router from forgetting a connection that is silent while a model thinks.
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), 60)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
    if hasattr(socket, name)
]


def time_limit(whole_s: float, silence_s: float) -> httpx2.Timeout:
    """Return a timeout of `whole_s` for a whole request, and `silence_s` for any one read.

    No request waits for the pool, so that field carries the whole limit.
    """
    return httpx2.Timeout(silence_s, connect=CONNECT_S, pool=whole_s)


class HttpClient(httpx2.Client):
    """What an SDK takes as its `http_client`, for one server, on threads or greenlets.

    It raises `ConnectError`, `ProxyError` or `WriteError` only where the server cannot have had
    the request. Idle connections are kept here, because httpcore's own pool looks at every
    connection for every request, which is too slow for a thousand.
    """

    def __init__(self, origin: str, env: Mapping[str, str]) -> None:
        headers = {"accept-encoding": "gzip"}
        super().__init__(transport=httpx2.BaseTransport(), trust_env=False, headers=headers)
        self._origin = _core_url(httpx2.URL(origin)).origin
        self._pool_options = _pool_options(httpx2.URL(origin), env)
        self._idle: deque[_Connection] = deque()  # the longest idle on the left

    def send(self, request: httpx2.Request, *, stream: bool = False, **_: Any) -> httpx2.Response:
        """Send a request. Unlike httpx, follow no redirect, keep no cookie and log no address."""
        url = _core_url(request.url)
        if url.origin != self._origin:
            raise httpx2.ConnectError(
                f"it pointed to {request.url.host}, which must not see the key"
            )
        while True:
            # Raised before anything is sent, by an idle connection that the server has closed.
            with suppress(httpcore2.ConnectionNotAvailable):
                response = self._connection().send(request, url)
                break
        if not stream:
            response.read()
        return response

    def close(self) -> None:
        """Close the idle connections."""
        with suppress(IndexError):
            while True:
                self._idle.pop().http.close()

    def _connection(self) -> "_Connection":
        """Return the connection that was last idle, or a new one, closing any that are stale."""
        with suppress(IndexError):
            # A server that closes just as we send looks like a lost reply, so we close first.
            while self._idle[0].idle_since < monotonic() - _IDLE_S:
                self._idle.popleft().http.close()
            return self._idle.pop()
        return _Connection(self._origin, self._pool_options, self._idle)


class _Connection(httpcore2.SyncBackend):
    """One connection, and the state of the request that is on it."""

    def __init__(
        self, origin: httpcore2.Origin, options: dict[str, Any], idle: deque["_Connection"]
    ) -> None:
        pool = httpcore2.ConnectionPool(network_backend=self, **options)
        self.http = pool.create_connection(origin)
        self.deadline = self.idle_since = 0.0
        self._idle = idle
        self._proxy: httpcore2.Proxy | None = options["proxy"]
        self._sent = False

    def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore2.NetworkStream:
        """Open a socket that has keep-alive probes and obeys this connection's deadline."""
        return _TimedStream(super().connect_tcp(host, port, CONNECT_S, None, _KEEP_ALIVE), self)

    def send(self, request: httpx2.Request, url: httpcore2.URL) -> httpx2.Response:
        """Start the request's deadline, send it, and return the response with its body unread."""
        self.deadline, self._sent = monotonic() + request.extensions["timeout"]["pool"], False
        outgoing = httpcore2.Request(
            request.method,
            url,
            headers=request.headers.raw,
            content=self._upload(request),
            extensions=request.extensions,
        )
        with self.as_httpx_errors():
            reply = self.http.handle_request(outgoing)
        body = _ResponseBody(reply, self)
        return httpx2.Response(reply.status, headers=reply.headers, stream=body, request=request)

    def release(self) -> None:
        """Put the connection back among the idle ones, if it can take another request."""
        if self.http.is_available():
            self.idle_since = monotonic()
            self._idle.append(self)

    @contextmanager
    def as_httpx_errors(self) -> Iterator[None]:
        """Raise httpx's errors for httpcore's, with the system's own error as the cause."""
        try:
            yield
        except _FAILURES as error:
            self.http.close()
            cause = error.args[0] if error.args and isinstance(error.args[0], OSError) else None
            said = getattr(cause, "strerror", None) or str(error) or "the server closed it"
            kind: type[httpx2.TransportError] = httpx2.WriteError
            if self._sent:
                timed_out = isinstance(error, httpcore2.TimeoutException)
                kind = httpx2.ReadTimeout if timed_out else httpx2.ReadError
            elif isinstance(error, httpcore2.ProxyError):
                kind = httpx2.ProxyError
            elif isinstance(error, httpcore2.ConnectError | httpcore2.ConnectTimeout):
                kind = httpx2.ConnectError
                if self._proxy:
                    said = f"through the proxy {self._proxy.url.host.decode()}: {said}"
            elif isinstance(error, httpcore2.LocalProtocolError):
                said = "one of its headers is not valid"  # the error would quote it
            raise kind(said) from cause

    def _upload(self, request: httpx2.Request) -> Iterator[bytes]:
        """Yield the request's body in pieces, and then note that all of it has gone out.

        Between pieces the deadline is checked, while a slow server takes a large body.
        """
        content = request.read()
        for start in range(0, len(content), _WRITE_BYTES):
            yield content[start : start + _WRITE_BYTES]
        self._sent = True


class _ResponseBody(httpx2.SyncByteStream):
    """A response's body, which frees its connection when it is closed."""

    def __init__(self, reply: httpcore2.Response, connection: _Connection) -> None:
        self._reply, self._connection = reply, connection

    def __iter__(self) -> Iterator[bytes]:
        if self._reply.status < 300:
            with self._connection.as_httpx_errors():
                yield from self._reply.iter_stream()
            return
        # The SDK reads all of an error's body, and its status stands even without it.
        self._connection.deadline = min(self._connection.deadline, monotonic() + CONNECT_S)
        size = 0
        with suppress(*_FAILURES):
            for chunk in self._reply.iter_stream():
                yield chunk
                if (size := size + len(chunk)) > _MAX_ERROR_BYTES:
                    break

    def close(self) -> None:
        """Close the reply, and give its connection back to the pool."""
        self._reply.close()
        self._connection.release()


class _TimedStream(httpcore2.NetworkStream):
    """A socket whose reads and writes end at its connection's deadline."""

    def __init__(self, stream: httpcore2.NetworkStream, connection: _Connection) -> None:
        self._stream, self._connection = stream, connection
        self._grace_ends: float | None = None

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        """Read before the deadline, with a short grace period if this process was itself late."""
        now = monotonic()
        due = min(self._connection.deadline, now + (timeout or CONNECT_S))
        if now < due:
            self._grace_ends = None
            with suppress(httpcore2.ReadTimeout):
                return self._stream.read(max_bytes, due - now)
            now = monotonic()
        # A process that was suspended or starved is late, and may have a paid reply waiting.
        if self._grace_ends is None:
            self._grace_ends = now + min(max(now - due, _MIN_GRACE_S), _MAX_GRACE_S)
        if now >= self._grace_ends:
            raise httpcore2.ReadTimeout("timed out")
        return self._stream.read(max_bytes, self._grace_ends - now)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        """Send bytes within what is left of the call's deadline."""
        self._grace_ends = None
        if buffer:
            if (left := self._connection.deadline - monotonic()) <= 0:
                raise httpcore2.WriteTimeout("timed out")
            self._stream.write(buffer, left)

    def start_tls(self, *args: Any, **options: Any) -> httpcore2.NetworkStream:
        """Begin TLS, and return the new stream under the same deadline."""
        return _TimedStream(self._stream.start_tls(*args, **options), self._connection)

    def close(self) -> None:
        """Close the underlying stream."""
        self._stream.close()

    def get_extra_info(self, info: str) -> Any:
        """Return what the underlying stream says of itself, such as its socket."""
        return self._stream.get_extra_info(info)


def _core_url(url: httpx2.URL) -> httpcore2.URL:
    """Convert httpx's URL to httpcore's."""
    return httpcore2.URL(
        scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
    )


def _pool_options(server: httpx2.URL, env: Mapping[str, str]) -> dict[str, Any]:
    """Return the proxy and the certificates that `env` names, as a connection pool's arguments."""
    url = _proxy_for(server, env)
    trust = _ssl_context(env) if "https" in (server.scheme, url and url.scheme) else None
    proxy = url and httpcore2.Proxy(
        _core_url(url),
        auth=(url.username.encode(), url.password.encode()) if url.userinfo else None,
        ssl_context=trust if url.scheme == "https" else None,
    )
    return {"proxy": proxy, "ssl_context": trust}


def _proxy_for(server: httpx2.URL, env: Mapping[str, str]) -> httpx2.URL | None:
    """Return the proxy that `env` sets for this server, or `None` if it is reached directly."""

    def setting(kind: str) -> str:
        return env.get(f"{kind}_proxy", env.get(f"{kind.upper()}_PROXY", "")).strip()

    address, exempt = setting(server.scheme) or setting("all"), setting("no")
    if not address or proxy_bypass_environment(server.netloc.decode(), {"no": exempt}):
        return None
    for network in exempt.split(","):
        with suppress(ValueError):
            if ip_address(server.host) in ip_network(network.strip(), strict=False):
                return None
    with suppress(httpx2.InvalidURL):
        proxy = httpx2.URL(address if "://" in address else f"http://{address}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise InputError(
        f"the proxy set for {server} is not an http:// or https:// address",
        fix=f"Correct {server.scheme.upper()}_PROXY or ALL_PROXY, or put the host in NO_PROXY.",
    )


def _ssl_context(env: Mapping[str, str]) -> ssl.SSLContext:
    """Return a TLS context that trusts the authorities in `env`, or the system's and Mozilla's."""
    folder = env.get("SSL_CERT_DIR") or None
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if bundle := env.get(name):
            try:
                return ssl.create_default_context(cafile=bundle, capath=folder)
            except OSError as error:
                cause = f"no certificates can be read from {bundle} ({error.strerror})"
                fix = "Point it at a PEM file, or unset it."
                raise InputError(cause, where=name, fix=fix) from None
    context = ssl.create_default_context(capath=folder)
    if not folder:
        context.load_verify_locations(certifi.where())  # Python on macOS sees none of the system's
    return context
