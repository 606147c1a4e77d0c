"""Debian's Chromium and Firefox, headless, driven by Playwright. Each starts once for a session.

Playwright drives the stock Firefox over WebDriver BiDi, where `tap` and `emulate_media` do nothing
and `go_back` within one page never returns. Use `evaluate("history.back()")` for that, and mark
a test of touch or print with `chromium_only`.
"""

import asyncio
import shutil
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.needs import program, wait_for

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
    "browser.download.alwaysOpenPanel": False,  # it would take the keyboard
    # Starting a process for each page is most of what a test costs.
    "dom.ipc.processPrelaunch.enabled": False,
    "dom.ipc.keepProcessesAlive.file": 1,
    "dom.ipc.keepProcessesAlive.web": 1,
    "fission.autostart": False,
    # Playwright waits for ever for a page that Back takes from the cache, so Back reloads it.
    "browser.sessionhistory.max_total_viewers": 0,
}
_tabs = {}  # by browser: the one that stays open between tests


def _launch(playwright, name):
    if name == "chromium":
        path = program("chromium", "chromium-browser", "google-chrome", get="install Chromium")
        return playwright.chromium.launch(executable_path=path, args=_CHROMIUM_FLAGS)
    path = program("firefox-esr", "firefox", get="install Firefox")
    return playwright.firefox.launch(
        channel="moz-firefox",
        executable_path=path,
        firefox_user_prefs=_FIREFOX_PREFERENCES,
        downloads_path=_firefox_downloads().name,
    )


@cache
def _firefox_downloads():
    return TemporaryDirectory()


def download(page, folder, button="#download"):
    """Click a button, and move the file that the browser then saves into `folder`."""
    if page.context.browser.browser_type.name == "chromium":
        with page.expect_download() as started:
            page.click(button)
        started.value.save_as(path := folder / started.value.suggested_filename)
        return path

    # Playwright does not report Firefox's download of a file that the page made.
    def finished():
        files = list(Path(_firefox_downloads().name).iterdir())
        return (
            len(files) == 1 and files[0].suffix != ".part" and files[0].stat().st_size and files[0]
        )

    page.click(button)
    saved = wait_for(finished, "the download")
    return Path(shutil.move(saved, folder / saved.name))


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
                if _tabs.get(browser) not in context.pages:
                    context.close()

    yield use
    with _running(loop):
        playwright.stop()


@pytest.fixture(params=["chromium", "firefox"])
def browser(request, _use_browser):
    """Runs the test once in each browser."""
    with _use_browser(request.param) as browser:
        yield browser


@contextmanager
def _opened(page, path):
    """Fails if the page throws, logs anything, or asks for anything but itself."""
    troubles = []

    def note_request(request):
        if not request.url.startswith((path.as_uri(), "data:", "blob:")):
            troubles.append(f"requested {request.url}")

    listeners = {
        "pageerror": lambda error: troubles.append(f"threw {error}"),
        "console": lambda message: troubles.append(f"logged {message.text}"),
        "request": note_request,
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.goto(path.as_uri())
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert troubles == []


@pytest.fixture
def open_page(browser):
    """Opens a file as on a computer of its own, with nothing saved. Gives Playwright's `Page`."""

    def open_file(path, viewport=DESKTOP, **options):
        page = browser.new_context(viewport=viewport, **options).new_page()
        return pages.enter_context(_opened(page, path))

    with ExitStack() as pages:
        yield open_file


@pytest.fixture
def open_in_tab(browser):
    """Like `open_page`, and a second quicker: every test gets the same tab, with what it saved."""
    if browser not in _tabs:
        _tabs[browser] = browser.new_context().new_page()
    _tabs[browser].set_viewport_size(DESKTOP)
    with ExitStack() as pages:
        yield lambda path: pages.enter_context(_opened(_tabs[browser], path))


@pytest.fixture
def page(_use_browser):
    """A blank page in Chromium, for what a server shows."""
    with _use_browser("chromium") as browser:
        yield browser.new_page()
