import os

import pytest

from panoptes.providers import client as clients
from tests.providers.canned import KEY, serving


@pytest.fixture(autouse=True)
def _no_proxy_and_no_old_clients(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(clients, "_clients", {})


@pytest.fixture
def server(monkeypatch):
    """A canned server, as the provider `lab`."""
    with serving() as canned:
        monkeypatch.setenv("LAB_BASE_URL", canned.url)
        monkeypatch.setenv("LAB_API_KEY", KEY)
        yield canned
