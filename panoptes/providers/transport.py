"""The SDKs' HTTP, done by urllib3.

It takes far less CPU than their own stack, follows no redirect, and knows of each failure
whether the whole request had gone out, which decides whether the call may have been billed.
"""

import os
import socket
import ssl
import time
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import httpx2
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from panoptes.core.errors import InputError

CONNECT_S = 5.0
_SEND_S = 600.0
_IDLE_S = 4.0  # uvicorn, Node and llama.cpp close an idle connection after 5 s
_KEPT_CONNECTIONS = 4096
_CHUNK = 1 << 16
_MOST_ERROR_BYTES = 1 << 16
_ACCEPTED = {"accept-encoding": "gzip"}

_BROKEN = (OSError, HTTPException, urllib3.exceptions.HTTPError)


class Http(httpx2.Client):
    """What an SDK takes as its `http_client`, for one server.

    It raises `ConnectError` or `WriteError` only where the server cannot have had the request.
    """

    def __init__(self, origin: str) -> None:
        super().__init__(transport=httpx2.BaseTransport(), trust_env=False)
        self._origin = httpx2.URL(origin)
        self._manager = _manager_for(origin)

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
        try:
            reply = self._manager.urlopen(
                request.method,
                str(url),
                body=request.read() or None,
                headers=dict(request.headers.multi_items(), **_ACCEPTED),
                timeout=urllib3.Timeout(
                    connect=CONNECT_S, read=request.extensions["timeout"]["read"]
                ),
                retries=False,
                redirect=False,
                preload_content=False,
            )
        except _BROKEN as error:
            raise _lost(error) from error
        headers = [
            (name.encode("latin-1"), value.encode("latin-1"))
            for name, value in reply.headers.items()
            if name.lower() != "content-encoding"  # urllib3 has undone it
        ]
        body = _Body(reply)
        if reply.status >= 300:
            return httpx2.Response(
                reply.status, headers=headers, content=body.start(), request=request
            )
        response = httpx2.Response(reply.status, headers=headers, stream=body, request=request)
        if not stream:
            response.read()
        return response


class _Body(httpx2.SyncByteStream):
    def __init__(self, reply: urllib3.BaseHTTPResponse) -> None:
        self._reply = reply

    def __iter__(self) -> Iterator[bytes]:
        try:
            while chunk := self._reply.read1(_CHUNK, decode_content=True):
                yield chunk
        except _BROKEN as error:
            raise _lost(error) from error

    def start(self) -> bytes:
        """As much of an error's body as is worth reading. Its status stands even without it."""
        content, deadline = b"", time.monotonic() + CONNECT_S
        try:
            for chunk in self:
                content += chunk
                if len(content) > _MOST_ERROR_BYTES or time.monotonic() > deadline:
                    break
        except httpx2.TransportError:
            pass
        self.close()
        return content

    def close(self) -> None:
        self._reply.close()  # a connection that was read to the end is already back in its pool
        self._reply.release_conn()


def _lost(error: Exception) -> httpx2.TransportError:
    if isinstance(error, TimeoutError | urllib3.exceptions.TimeoutError):
        return httpx2.ReadTimeout("timed out")
    return httpx2.ReadError(str(error.args[-1] if error.args else error))


class _Connection(HTTPConnection):
    """Tells a request that never arrived from a reply that was lost."""

    _idle_since = 0.0
    _cut_off: OSError | None = None

    @property
    def is_connected(self) -> bool:
        # A server that closes just as we send looks like a lost reply, so we close first.
        return time.monotonic() - self._idle_since < _IDLE_S and super().is_connected

    def connect(self) -> None:
        try:
            super().connect()
        except _BROKEN as error:
            cause = error.__cause__ or error
            through = f"through the proxy {self.proxy.host}: " if self.proxy else ""
            raise httpx2.ConnectError(
                f"{through}{getattr(cause, 'strerror', 0) or cause}"
            ) from cause

    def request(self, *args: Any, **options: Any) -> None:
        if self.is_closed:
            self.connect()
        self.timeout, self._cut_off = _SEND_S, None
        try:
            super().request(*args, **options)
        except TimeoutError as error:
            raise httpx2.WriteError("timed out") from error
        except OSError as error:
            self._cut_off = error  # there may still be a reply, such as a 413

    def getresponse(self) -> Any:
        try:
            reply = super().getresponse()
        except _BROKEN:
            if self._cut_off:
                raise httpx2.WriteError(str(self._cut_off)) from self._cut_off
            raise
        self._idle_since = time.monotonic()
        return reply


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _TlsConnection


def _manager_for(origin: str) -> urllib3.PoolManager:
    settings: dict[str, Any] = {"maxsize": _KEPT_CONNECTIONS, "socket_options": _socket_options()}
    proxy = _proxy_for(origin)
    if origin.startswith("https"):
        settings["ssl_context"] = _trust()
    if proxy is None:
        manager = urllib3.PoolManager(**settings)
    else:
        if proxy.scheme == "https":
            settings["proxy_ssl_context"] = _trust()
            settings.setdefault("ssl_context", settings["proxy_ssl_context"])
        login = urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth))
        manager = urllib3.ProxyManager(
            proxy._replace(auth=None).url, proxy_headers=login, **settings
        )
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
    return manager


def _proxy_for(origin: str) -> urllib3.util.Url | None:
    url, proxies = urlsplit(origin), getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or proxy_bypass(url.netloc):
        return None
    try:
        proxy = urllib3.util.parse_url(address if "://" in address else f"http://{address}")
    except ValueError:
        proxy = urllib3.util.Url()
    if proxy.scheme not in ("http", "https") or not proxy.host:
        raise InputError(
            f"the proxy set for {origin} is not an http:// or https:// address",
            fix=f"Correct {url.scheme.upper()}_PROXY or ALL_PROXY, or put the host in NO_PROXY.",
        )
    return proxy


def _trust() -> ssl.SSLContext:
    """The authorities that the environment names, or else the system's and Mozilla's."""
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if bundle := os.environ.get(name):
            try:
                return ssl.create_default_context(
                    cafile=bundle, capath=os.environ.get("SSL_CERT_DIR")
                )
            except OSError as error:
                raise InputError(
                    f"no certificates can be read from {bundle} ({error.strerror})",
                    where=name,
                    fix="Point it at a PEM file, or unset it.",
                ) from None
    if folder := os.environ.get("SSL_CERT_DIR"):
        return ssl.create_default_context(capath=folder)
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # Python on macOS sees none of the system's
    return context


def _socket_options() -> list[tuple[int, int, int]]:
    """Probes keep a router from forgetting a connection that is silent while a model thinks."""
    options = [
        (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    ]
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):
        if hasattr(socket, name):
            options.append((socket.IPPROTO_TCP, getattr(socket, name), 60))
    return options
