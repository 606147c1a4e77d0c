"""What a peer's script is to do. Importing this keeps the script from resolving any other host."""

import json
import socket
import sys
from types import SimpleNamespace
from typing import Any

_resolve = socket.getaddrinfo


def _only_loopback(host: Any, *args: Any, **options: Any) -> Any:
    if host not in ("127.0.0.1", b"127.0.0.1", "localhost", None):
        raise socket.gaierror(socket.EAI_NONAME, f"benchmarks stay on loopback, not {host}")
    return _resolve(host, *args, **options)


socket.getaddrinfo = _only_loopback

order = SimpleNamespace(**json.loads(sys.argv[1]))
prompts = [f"{order.preamble}Case {n // 100}-{n % 100}." for n in range(order.cells)]
