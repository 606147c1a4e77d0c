"""One HTTP reply, read from a socket. llhttp parses it, at a fraction of http.client's CPU."""

import socket
import zlib
from collections.abc import Callable, Iterator

import httpx2
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

_CHUNK = 1 << 16
_MAX_HEAD_BYTES = 1 << 20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Reply(httpx2.SyncByteStream):
    """Iterates over the body. If that is read to its end, `reuse` may be given the socket."""

    def __init__(self, link: socket.socket, reuse: Callable[[socket.socket], None]) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._link: socket.socket | None = link
        self._reuse = reuse
        self._parser: HttpResponseParser | None = HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)  # as h11 does
        self._pieces: list[bytes] = []
        self._unyielded = 0  # bytes since the last piece of body
        self._packed = self._framed = self._complete = self._keep_alive = False

    def read_head(self) -> None:
        while not self.status:
            self._receive()

    def __iter__(self) -> Iterator[bytes]:
        return _unpacked(self._body()) if self._packed else self._body()

    def close(self) -> None:
        link, self._link, self._parser = self._link, None, None  # the parser refers back to us
        if link and self._complete and self._keep_alive:
            self._reuse(link)
        elif link:
            link.close()

    def _body(self) -> Iterator[bytes]:
        while self._pieces or not self._complete:
            pieces, self._pieces = self._pieces, []
            if pieces:
                yield b"".join(pieces)
            else:
                self._receive()

    def _receive(self) -> None:
        assert self._link
        assert self._parser
        try:
            data = self._link.recv(_CHUNK)
            self._unyielded += len(data)
            self._parser.feed_data(data)
        except TimeoutError as error:
            raise httpx2.ReadTimeout("timed out") from error
        except (OSError, HttpParserError, HttpParserUpgrade) as error:
            self._keep_alive = False
            if not self._complete:  # what follows a whole reply does not spoil it
                raise httpx2.ReadError(str(error)) from error
            return
        if self._unyielded > _MAX_HEAD_BYTES:
            raise httpx2.ReadError("its headers have no end")
        if not data:
            if self._framed or not self.status:
                raise httpx2.ReadError("the server closed it")
            self._complete = True  # a body of no stated length ends with the connection

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second reply to one request")
        self.headers = []  # any so far were those of a 100 or a 103

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # or it is a trailer
            self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) >= 200:
            named = dict(self.headers)
            self.status, self._keep_alive = status, self._parser.should_keep_alive()
            self._framed = b"content-length" in named or b"transfer-encoding" in named
            self._packed = named.get(b"content-encoding", b"").lower() in (b"gzip", b"deflate")
            self.headers = [pair for pair in self.headers if pair[0] != b"content-encoding"]

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._unyielded = 0

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)


def _unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """A little at a time, so that the reader's bound on size holds against a bomb."""
    unpacker = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        for chunk in chunks:
            while (piece := unpacker.decompress(chunk, _CHUNK)) or unpacker.unused_data:
                yield piece
                chunk = unpacker.unconsumed_tail
                if unpacker.unused_data:  # gzip may come in several members
                    chunk, unpacker = unpacker.unused_data, zlib.decompressobj(_GZIP_OR_ZLIB)
    except zlib.error as error:
        raise httpx2.ReadError(f"its gzip is damaged ({error})") from error
