"""A loopback server that says whatever a test tells it to, and replies to start from."""

import json
import os
import socket
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from panoptes.core.calls import ModelSpec, Request, dialogue
from panoptes.providers.client import Providers
from panoptes.providers.errors import CallError

KEY = "sk-canned-0123456789/abcdef"
APIS = ("messages", "chat", "responses")


_providers = {}


def providers():
    """Those of the environment as it is now, with their connections kept between calls."""
    return _providers.setdefault(tuple(os.environ.items()), Providers(dict(os.environ)))


def client_for(spec):
    return providers().client(spec)


def batch_client_for(spec):
    return providers().batch_client(spec)


def ask(api="chat", *messages, model="lab/m", system=None, schema=None, **spec):
    spec = ModelSpec(model, api=api, **spec)
    return client_for(spec)(Request(spec, dialogue(*messages or ["Hi"]), system, schema))


def failure(*args, **options):
    try:
        answer = ask(*args, **options)
    except CallError as error:
        return error
    raise AssertionError(f"this passed as an answer: {answer}")


def good(api, text="Yes.", **changes):
    return {
        "messages": {
            "type": "message",
            "model": "m-1",
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
            "usage": {"input_tokens": 10, "output_tokens": 2},
        },
        "chat": {
            "model": "m-1",
            "choices": [{"finish_reason": "stop", "message": {"content": text}}],
            "usage": {"prompt_tokens": 10, "completion_tokens": 2},
        },
        "responses": {
            "model": "m-1",
            "status": "completed",
            "error": None,
            "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}],
            "usage": {"input_tokens": 10, "output_tokens": 2},
        },
    }[api] | changes


def sse(*events):
    data = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f": waiting\r\n\r\ndata: {item}\r\n\r\n" for item in data).encode()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.body = json.loads(body) if body.startswith(b"{") else body
        self.note(self.body)
        with suppress(OSError):
            self.server.act(self)

    do_GET = do_POST  # noqa: N815

    def note(self, body=None):
        headers = {name.lower(): value for name, value in self.headers.items()}
        seen = SimpleNamespace(path=self.path, headers=headers, body=body, peer=self.client_address)
        self.server.seen.append(seen)

    def say(self, body, status=200, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response_only(status)
        for name, value in ({"content-length": len(content)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *_):
        pass


class Canned(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler, tls):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.seen = []
        self.reply(good("chat"))

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # clients hang up, as they should
            super().handle_error(request, client_address)

    def reply(self, body, status=200, headers=None):
        self.act = lambda handler: handler.say(body, status, headers)

    def stream(self, *events):
        self.reply(sse(*events), headers={"content-type": "text/event-stream"})

    @property
    def last(self):
        return self.seen[-1]


@contextmanager
def serving(handler=Handler, tls=None):
    with Canned(handler, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
