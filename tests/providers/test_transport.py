import base64
import errno
import gzip
import json
import select
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest
import trustme

from panoptes.core.errors import InputError
from panoptes.providers import transport
from tests.providers.canned import KEY, Handler, ask, failure, good, serving
from tests.support.needs import free_port, wait_for

HERE = Path(__file__).parent
BOTH_SDKS = pytest.mark.parametrize("api", ["messages", "chat"])

ON_GREENLETS = """
from gevent import monkey; monkey.patch_all()
import gevent
from canned import ask
calls = [gevent.spawn(ask, "chat", str(n)) for n in range(40)]
print([call.get().text for call in calls] == [str(n) for n in range(40)])
"""


class Proxy(Handler):
    def do_CONNECT(self):  # noqa: N802
        self.note()
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as upstream:
            self.wfile.write(b"HTTP/1.1 200 Connected\r\n\r\n")
            other = {upstream: self.connection, self.connection: upstream}
            with suppress(OSError):
                while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[ready].sendall(data)
        self.close_connection = True


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(path := tmp_path_factory.mktemp("ca") / "ca.pem")
    return ca, str(path)


def tls_for(name, ca):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert(name).configure_cert(context)
    return context


@pytest.fixture
def secure(authority, monkeypatch):
    with serving(tls=tls_for("127.0.0.1", authority[0])) as canned:
        monkeypatch.setenv("LAB_BASE_URL", canned.url)
        monkeypatch.setenv("LAB_API_KEY", KEY)
        yield canned


def echo_when_all_have_come(count):
    everyone = threading.Barrier(count, timeout=60)

    def act(handler):
        mine = next(seen for seen in handler.server.seen if seen.peer == handler.client_address)
        everyone.wait()
        handler.say(good("chat", mine.body["messages"][0]["content"]))

    return act


@BOTH_SDKS
def test_an_untrusted_certificate_stops_the_provider_before_the_key_is_sent(secure, api):
    error = failure(api)
    assert (error.action, error.cause, error.maybe_billed) == ("stop_provider", "tls", False)
    assert "SSL_CERT_FILE" in error.fix
    assert not secure.seen


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
def test_a_named_authority_is_trusted(secure, authority, monkeypatch, variable):
    monkeypatch.setenv(variable, authority[1])
    assert ask().text == "Yes."


def test_a_trusted_certificate_for_another_name_is_refused(authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority[1])
    with serving(tls=tls_for("other.example", authority[0])) as server:
        monkeypatch.setenv("LAB_BASE_URL", server.url)
        assert failure().cause == "tls"


def test_a_missing_authority_file_is_named(secure, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "gone.pem"))
    with pytest.raises(InputError, match="SSL_CERT_FILE: no certificates"):
        ask()


def test_https_goes_through_the_proxy_which_sees_no_key(secure, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority[1])
    with serving(Proxy) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//me:p%40ss@"))
        assert [ask().text, ask().text] == ["Yes.", "Yes."]
    (tunnel,) = proxy.seen
    assert f"https://{tunnel.path}" == secure.url
    assert base64.b64decode(tunnel.headers["proxy-authorization"].split()[1]) == b"me:p@ss"
    assert KEY not in str(tunnel)
    assert "proxy-authorization" not in secure.last.headers


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_proxy_itself_may_speak_tls(authority, monkeypatch, scheme):
    monkeypatch.setenv("SSL_CERT_FILE", authority[1])
    monkeypatch.setattr(transport, "_IDLE_S", 60)
    tls = tls_for("127.0.0.1", authority[0])
    with serving(Proxy, tls) as proxy, serving(tls=tls if scheme == "https" else None) as server:
        monkeypatch.setenv("LAB_BASE_URL", server.url)
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("//", "//me:secret@"))
        assert [ask().text, ask().text] == ["Yes.", "Yes."]
    assert len({seen.peer for seen in proxy.seen}) == 1
    assert all("proxy-authorization" in seen.headers for seen in proxy.seen)
    assert len(server.seen) == (2 if scheme == "https" else 0)


@pytest.mark.parametrize("exempt", ["", "127.0.0.1", "127.0.0.0/8"])
def test_http_goes_through_the_proxy_unless_the_host_is_exempt(server, monkeypatch, exempt):
    with serving() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("NO_PROXY", f"a.example, {exempt}")
        ask()
    relayed = [] if exempt else [f"{server.url}/v1/chat/completions"]
    assert ([seen.path for seen in proxy.seen], len(server.seen)) == (relayed, bool(exempt))


def test_a_dead_proxy_is_named_without_its_password(server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://me:hunter2@127.0.0.1:{free_port()}")
    error = failure()
    assert (error.cause, error.maybe_billed) == ("unreachable", False)
    assert "through the proxy" in str(error)
    assert "hunter2" not in str(error)


@BOTH_SDKS
@pytest.mark.parametrize("status", [302, 307])
def test_a_key_never_follows_a_redirect(server, api, status):
    with serving() as elsewhere:
        server.reply(b"", status, {"location": f"{elsewhere.url}/v1"})
        error = failure(api)
    assert (error.action, error.cause, elsewhere.seen) == ("stop_provider", "redirect", [])
    assert elsewhere.url in str(error)


@BOTH_SDKS
def test_a_server_that_is_not_there_is_unreachable_and_free(monkeypatch, api):
    monkeypatch.setenv("LAB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    error = failure(api)
    assert (error.action, error.cause, error.maybe_billed) == ("retry", "unreachable", False)
    assert "LAB_BASE_URL" in error.fix


@BOTH_SDKS
def test_a_reply_that_is_lost_late_or_cut_may_have_been_billed(server, api):
    def cut(handler):
        handler.say(b"{", headers={"content-length": 99})
        handler.hang_up()

    acts = ((Handler.hang_up, "reply_lost", 60), (cut, "reply_lost", 60), (id, "timeout", 0.05))
    for server.act, cause, timeout in acts:
        error = failure(api, timeout=timeout)
        assert (error.action, error.cause, error.maybe_billed) == ("retry", cause, True)


BODY = json.dumps(good("chat", "long " * 40_000)).encode()
OK = b"HTTP/1.1 200 OK\r\n"
SIZED = b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"


def chunks(content):
    pieces = (content[start : start + 100] for start in range(0, len(content), 100))
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)


def says_and_closes(raw):
    return lambda handler: (handler.wfile.write(raw), handler.hang_up())


TWO_MEMBERS = gzip.compress(BODY[:99]) + gzip.compress(BODY[99:])
WHOLE = {
    "chunked, with a trailer": OK + CHUNKED + chunks(BODY) + b"0\r\nTook: 1\r\n\r\n",
    "gzip": OK + b"Content-Encoding: GZIP\r\n" + CHUNKED + chunks(TWO_MEMBERS) + b"0\r\n\r\n",
    "ended by closing": b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
    "after early hints": b"HTTP/1.1 103 Early Hints\r\nLink: </>\r\n\r\n" + OK + SIZED,
    "bare line feeds": (OK + SIZED).replace(b"\r\n", b"\n"),
    "two lengths": OK + b"Content-Length: %d\r\n" % len(BODY) + SIZED,
    "followed by rubbish": OK + SIZED + b"rubbish",
}
BROKEN = {
    "no last chunk": OK + CHUNKED + chunks(BODY),
    "not gzip": OK + b"Content-Encoding: gzip\r\n" + SIZED,
    "not HTTP": b"SSH-2.0-OpenSSH\r\n",
    "endless headers": OK + b"A: b\r\n" * 200_000 + SIZED,
}


@pytest.mark.parametrize("form", WHOLE)
def test_every_form_of_a_whole_reply_is_read(server, form):
    server.act = says_and_closes(WHOLE[form])
    assert ask().text == "long " * 40_000


@pytest.mark.parametrize("form", BROKEN)
def test_a_broken_reply_is_never_an_answer(server, form):
    server.act = says_and_closes(BROKEN[form])
    error = failure()
    assert (error.cause, error.maybe_billed) == ("reply_lost", True)


def test_a_request_for_another_server_is_never_sent(server):
    with serving() as elsewhere, pytest.raises(httpx2.ConnectError, match="must not see the key"):
        transport.HttpClient(server.url, {}).send(httpx2.Request("GET", elsewhere.url))
    assert not elsewhere.seen


@pytest.mark.parametrize("start", [OK, OK + CHUNKED], ids=["headers", "body"])
def test_a_reply_that_drips_ends_at_its_timeout(server, start):
    def drip(handler):
        handler.wfile.write(start)
        for _ in range(3000):
            handler.wfile.write(b"A: b\r\n" if start == OK else chunks(b" "))
            time.sleep(0.01)
        handler.hang_up()

    server.act = drip
    error = failure(timeout=0.1)
    assert (error.cause, error.maybe_billed) == ("timeout", True)


@pytest.mark.parametrize("prelude", ["", "from gevent import monkey; monkey.patch_all()"])
def test_a_reply_that_came_during_a_suspend_is_taken(server, prelude):
    def answer_a_suspended_caller(handler):
        caller.send_signal(signal.SIGSTOP)
        handler.say(good("chat"))
        time.sleep(1.5)  # past the timeout
        caller.send_signal(signal.SIGCONT)

    server.act = answer_a_suspended_caller
    script = f"{prelude}\nfrom canned import ask\nprint(ask(timeout=1).text)"
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=HERE) as caller:
        assert caller.stdout.read() == b"Yes.\n"


def test_a_call_that_finds_no_descriptor_was_not_sent(server, monkeypatch):
    def exhausted(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(socket, "create_connection", exhausted)
    error = failure()
    assert (error.action, error.cause, error.maybe_billed) == ("retry", "not_sent", False)
    assert "ulimit -n" in error.fix


@BOTH_SDKS
@pytest.mark.parametrize("status", [500, 502, 503, 504, 524])
def test_only_a_proxy_that_gave_up_waiting_may_have_been_billed(server, api, status):
    server.reply(b"<html>Sorry</html>", status)
    error = failure(api)
    assert (error.action, error.maybe_billed) == ("retry", status in (504, 524))


def test_a_request_that_the_server_would_not_take_is_free(monkeypatch):
    class Slams(Handler):
        def do_POST(self):  # noqa: N802
            self.close_connection = True

    with serving(Slams) as server:
        monkeypatch.setenv("LAB_BASE_URL", server.url)
        error = failure("chat", "x" * 30_000_000)
    assert (error.cause, error.maybe_billed) == ("not_sent", False)


def test_a_connection_is_reused_until_it_has_been_idle_too_long(server, monkeypatch):
    monkeypatch.setattr(transport, "_IDLE_S", 60)
    ask(), ask()
    monkeypatch.setattr(transport, "_IDLE_S", 0)
    ask()
    first, second, third = (seen.peer for seen in server.seen)
    assert first == second != third


def test_a_connection_that_the_server_closed_is_replaced_without_a_failure(server):
    closed = []

    def answer_and_close(handler):
        handler.say(good("chat"))
        handler.hang_up()
        closed.append(handler)

    server.act = answer_and_close
    for count in (1, 2, 3):
        assert ask().text == "Yes."
        wait_for(lambda count=count: len(closed) == count, "the server to close")


def test_calls_on_threads_overlap_and_get_their_own_answers(server):
    server.act = echo_when_all_have_come(20)
    prompts = [str(number) for number in range(20)]
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(lambda prompt: ask("chat", prompt).text, prompts)) == prompts


def test_calls_on_greenlets_overlap_over_tls(secure, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority[1])
    secure.act = echo_when_all_have_come(40)
    command = [sys.executable, "-c", ON_GREENLETS]
    assert subprocess.check_output(command, text=True, cwd=HERE) == "True\n"
