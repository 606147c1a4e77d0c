"""Opening a connection to a server. urllib3 does the proxy's tunnel and TLS."""

import os
import socket
import ssl
from http.client import HTTPException
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import httpx2
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection, ProxyConfig

from panoptes.core.errors import InputError

CONNECT_S = 5.0
_PORTS = {"http": 80, "https": 443}


class Dialer:
    """The way to one server, by the proxy and the authorities that the environment names."""

    def __init__(self, origin: str) -> None:
        self._server = server = urllib3.util.parse_url(origin)
        self._proxy = proxy = _proxy_for(origin)
        self._trust = _trust() if "https" in (server.scheme, proxy and proxy.scheme) else None
        self._login = urllib3.make_headers(
            proxy_basic_auth=unquote(proxy.auth) if proxy and proxy.auth else None
        )
        # With no tunnel, the proxy reads each request, which must say where to and who from.
        relayed = proxy is not None and server.scheme == "http"
        self.target_prefix = origin.encode() if relayed else b""
        self.headers = [(k.encode(), v.encode()) for k, v in self._login.items() if relayed]

    def dial(self) -> socket.socket:
        """Raises `ConnectError`."""
        connection = self._connection()
        try:
            connection.connect()
        except (OSError, HTTPException, urllib3.exceptions.HTTPError) as error:
            connection.close()
            cause = error.__cause__ or error
            through = f"through the proxy {self._proxy.host}: " if self._proxy else ""
            said = getattr(cause, "strerror", None) or cause
            raise httpx2.ConnectError(f"{through}{said}") from cause
        opened: socket.socket = connection.sock
        return opened

    def _connection(self) -> HTTPConnection:
        server, proxy = self._server, self._proxy
        options: dict[str, Any] = {"timeout": CONNECT_S, "socket_options": _socket_options()}
        if self._trust is None:
            return HTTPConnection(*_address(proxy or server), **options)
        options["ssl_context"] = self._trust
        if proxy is None or server.scheme == "http":
            return HTTPSConnection(*_address(proxy or server), **options)
        config = ProxyConfig(self._trust, False, None, None)
        tunnel = HTTPSConnection(*_address(proxy), proxy=proxy, proxy_config=config, **options)
        tunnel.set_tunnel(server.host or "", _address(server)[1], self._login, proxy.scheme or "")
        return tunnel


def _address(url: urllib3.util.Url) -> tuple[str, int]:
    return (url.host or "").strip("[]"), url.port or _PORTS[url.scheme or "http"]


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
