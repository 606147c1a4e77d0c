"""Debian's Chromium and Firefox, headless, driven by Playwright. Each starts once for a session.

Playwright drives the stock Firefox over WebDriver BiDi, where `tap` and `emulate_media` do nothing
and `go_back` within one page never returns. Use `evaluate("history.back()")` for that, and mark
a test of touch or print with `chromium_only`.
"""

import asyncio
from contextlib import contextmanager
from functools import cache

import pytest

from tests.support.needs import program

DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 664}  # what a phone's browser leaves for the page

chromium_only = pytest.mark.parametrize("browser", ["chromium"], indirect=True)

# Playwright turns off the rest of the browsers' own traffic: updates, telemetry and sync.
_CHROMIUM_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,  # spare processes, which only cost CPU here
}


def _launch(playwright, name):
    if name == "chromium":
        path = program("chromium", "chromium-browser", "google-chrome", get="install Chromium")
        return playwright.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)
    path = program("firefox-esr", "firefox", get="install Firefox")
    return playwright.firefox.launch(
        channel="moz-firefox", executable_path=path, firefox_user_prefs=_FIREFOX_PREFERENCES
    )


@contextmanager
def _running(loop):
    """Playwright leaves its event loop marked as running, which would break `asyncio.run` later."""
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(None)


@pytest.fixture(scope="session")
def _use_browser():
    """Gives a context manager that lends the named browser to a test, and closes its pages."""
    from playwright.sync_api import sync_playwright

    with _running(None):
        playwright = sync_playwright().start()
        loop = asyncio.get_running_loop()
    launched = cache(lambda name: _launch(playwright, name))

    @contextmanager
    def use(name):
        with _running(loop):
            browser = launched(name)
            yield browser
            for context in browser.contexts:
                context.close()

    yield use
    with _running(loop):
        playwright.stop()


@pytest.fixture(params=["chromium", "firefox"])
def browser(request, _use_browser):
    """Runs the test once in each browser."""
    with _use_browser(request.param) as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Opens a file as on a computer of its own, with nothing saved. Gives Playwright's `Page`.

    The test fails if the page throws, logs anything, or asks for anything but itself.
    """
    troubles = []

    def open_file(path, viewport=DESKTOP, **options):
        def note_request(request):
            if not request.url.startswith((path.as_uri(), "data:", "blob:")):
                troubles.append(f"requested {request.url}")

        page = browser.new_context(viewport=viewport, **options).new_page()
        page.on("pageerror", lambda error: troubles.append(f"threw {error}"))
        page.on("console", lambda message: troubles.append(f"logged {message.text}"))
        page.on("request", note_request)
        page.goto(path.as_uri())
        return page

    yield open_file
    assert troubles == []


@pytest.fixture
def page(_use_browser):
    """A blank page in Chromium, for what a server shows."""
    with _use_browser("chromium") as browser:
        yield browser.new_page()
