import subprocess
import sys

import pytest

from panoptes.core.calls import ModelSpec
from panoptes.core.errors import InputError
from panoptes.providers.endpoints import plugin_for
from tests.providers.canned import KEY, ask, batch_client_for, client_for, providers

PLUGIN = """
from panoptes.core.calls import ModelResponse

class Parrot:
    def __init__(self, model):
        self.name = model.model_id

    def complete(self, request):
        return ModelResponse(f"{self.name}: {request.messages[-1]}", "end", None)
"""


@pytest.mark.parametrize(
    ("provider", "variable"),
    [
        ("anthropic", "ANTHROPIC_API_KEY"),
        ("openai", "OPENAI_API_KEY"),
        ("my-lab", "MY_LAB_BASE_URL"),
    ],
)
def test_what_is_missing_is_named(provider, variable):
    with pytest.raises(InputError, match=f"{variable} is not set"):
        providers().check(provider)
    with pytest.raises(InputError, match=f"{variable} is not set"):
        client_for(ModelSpec(f"{provider}/m"))
    providers().warm_up(provider)


def test_the_simulator_needs_nothing_and_a_local_server_no_key(monkeypatch):
    monkeypatch.setenv("LAB_BASE_URL", "http://127.0.0.1:1")
    assert providers().check("sim") is providers().check("lab") is None


@pytest.mark.parametrize("address", ["localhost:8000", KEY, f"http://me:{KEY}@h", "http://h:port"])
def test_a_bad_address_is_refused_without_being_shown(monkeypatch, address):
    monkeypatch.setenv("LAB_BASE_URL", address)
    with pytest.raises(InputError, match="LAB_BASE_URL is not a server's address") as caught:
        providers().check("lab")
    assert KEY not in str(caught.value)


def test_a_key_may_have_space_around_it_but_not_inside(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f" {KEY}\n")
    assert providers().endpoint("openai").key == KEY
    assert KEY not in repr(providers().endpoint("openai"))
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(InputError, match="OPENAI_API_KEY holds a space") as caught:
        providers().check("openai")
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("https://a.example/v1beta/openai/", "https://a.example/v1beta/openai"),
        ("https://a.example/api", "https://a.example/api/v1"),
        ("https://a.example/serving-endpoints", "https://a.example/serving-endpoints"),
        ("https://a.openai.azure.com", "https://a.openai.azure.com/openai/v1"),
    ],
)
def test_hosted_servers_addresses_are_completed_only_where_that_is_safe(monkeypatch, given, used):
    monkeypatch.setenv("LAB_BASE_URL", given)
    assert providers().endpoint("lab").base_url("chat") == used


def test_checking_a_model_imports_no_sdk_and_no_price_table():
    script = (
        "import sys\n"
        "from panoptes.core.calls import ModelSpec\n"
        "from panoptes.providers import client, pricing\n"
        "client.Providers({}).check('sim')\n"
        "assert pricing.PriceBook().worst_case(ModelSpec('sim/a'), 9) == 0\n"
        "print({'anthropic', 'openai', 'httpx2', 'genai_prices'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_an_installed_package_adds_a_provider(tmp_path, monkeypatch, request):
    (tmp_path / "parrot_plugin.py").write_text(PLUGIN)
    (info := tmp_path / "parrot-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: parrot\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[panoptes.providers]\nparrot = parrot_plugin:Parrot\nbroken = parrot_plugin:Gone\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(plugin_for.cache_clear)
    providers().check("parrot")
    assert [ask(model=f"parrot/{name}").text for name in "ab"] == ["a: Hi", "b: Hi"]
    with pytest.raises(InputError, match="parrot_plugin:Gone cannot be loaded"):
        ask(model="broken/a")
    with pytest.raises(InputError, match="no batch API"):
        batch_client_for(ModelSpec("parrot/a"))
