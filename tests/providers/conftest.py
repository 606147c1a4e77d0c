import os

import pytest

from tests.providers.canned import KEY, serving


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def server(monkeypatch):
    """A canned server, as the provider `lab`."""
    with serving() as canned:
        monkeypatch.setenv("LAB_BASE_URL", canned.url)
        monkeypatch.setenv("LAB_API_KEY", KEY)
        yield canned
