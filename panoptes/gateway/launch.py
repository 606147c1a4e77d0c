"""Starting a gateway: its folder, and the environment of the program that runs behind it."""

import json
import re
import subprocess
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from dotenv import dotenv_values
from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.providers.endpoints import key_names, setting, url_names
from panoptes.providers.vendors import VENDORS
from panoptes.study.files import append_lines, read_text, write_whole
from panoptes.study.folder import SPEC_NAME, Study, open_study
from panoptes.study.logs import hold

_SPEC = """\
# The gateway relays calls to any model. Name one here to give it limits, a price or a bound.
# `--budget` is kept here, as budget_usd.

# [models.local]
# model = "lab/llama"
# price = { input = 0.2, output = 0.6 }
# max_tokens = 8192    # the most that it can write, for requests that do not say
# limits = { requests_per_minute = 600 }
"""
_BUDGET = re.compile(r"""^[ \t]*["']?budget_usd["']?[ \t]*=[ \t]*[^\s#]+""", re.MULTILINE)


def open_gateway(folder: Path) -> Study:
    """Open a gateway's folder as a study, and make it if it is absent."""
    if not (folder / SPEC_NAME).exists():
        if any(path.is_file() for path in (folder, *folder.parents)):
            raise InputError("this is a file, or inside one", where=folder, fix="Name a folder.")
        write_whole(folder / SPEC_NAME, _SPEC.encode())
    if (study := open_study(folder)).spec.families:
        raise InputError("this study has a plan of its own", where=folder, fix="Name a new folder.")
    if not study.is_gateway:
        study.logs.folder.mkdir(exist_ok=True)
        append_lines(study.logs.path("gateway"), ())
    return study


def with_budget(study: Study, budget_usd: float | None) -> Study:
    """Write a cap into a gateway's `study.toml`, if one is given, so that later runs keep it."""
    if budget_usd is None or budget_usd == study.spec.budget_usd:
        return study
    with hold(study.logs, "run"):  # or a gateway that is running here would adopt it
        setting, text = f"budget_usd = {float(budget_usd)}", read_text(study.path)
        if study.spec.budget_usd is not None:
            text = _BUDGET.sub(setting, text, count=1)
        else:
            text = f"{setting}\n{text}"
        write_whole(study.path, text.encode())
    return open_study(study.root)


_ADDRESS = re.compile(r"([A-Z][A-Z0-9_]*)_BASE_URL")
_ENDS_LIKE_AN_API = re.compile(r"https?://.*/(v\d\w*|openai|anthropic)/?")
# Services for models besides those in our table of vendors: first Inspect's, then others.
_MODEL_SERVICES = (
    "azureai|azure_mistral|azureai_mistral|cloudflare|cohere|litellm|litellm_proxy|llama_cpp_python"
    "|meta|model|ollama|perplexity|sambanova|sglang|vertex|vllm"
    "|ai21|baseten|dashscope|deepinfra|hyperbolic|minimax|nebius|novita|nvidia|zai|zhipuai"
)
_MODEL_KEY = re.compile(
    rf"(\w*(openai|anthropic)|{_MODEL_SERVICES})_(api_key|api_token|auth_token|admin_key)"
    r"|panoptes_broker",  # through which keys can be spent
    re.IGNORECASE,
)
# These can pay for models, and also open storage or data sets.
_GENERAL_KEY = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|PROFILE)|GOOGLE_APPLICATION_CREDENTIALS"
    r"|AWS_CONTAINER_(CREDENTIALS|AUTHORIZATION)_\w+|AWS_WEB_IDENTITY_TOKEN_FILE|IDENTITY_HEADER"
    r"|AZURE_(CLIENT_SECRET|CLIENT_CERTIFICATE_PATH|FEDERATED_TOKEN_FILE)|(HF|HUGGING_FACE_HUB)_TOKEN"
)
_NAMES_A_KEY = re.compile(r"_(PROFILE|CREDENTIALS|PATH|FILE|URI)$")
# If any of these is set, or TERM_PROGRAM is vscode, Inspect lets `.env` override the environment.
_VS_CODE = ("VSCODE_IPYTHON_KERNEL", "VSCODE_CLI_REQUIRE_TOKEN", "VSCODE_PID", "VSCODE_CWD")
_CLOUD_SETTINGS = {
    "anthropic/azure": ("ANTHROPIC_FOUNDRY_RESOURCE",),
    "anthropic/vertex": ("ANTHROPIC_VERTEX_PROJECT_ID",),
}
_GRACE_S = 5


class Shell(Struct, frozen=True):
    """The variables that the command would have had: the shell's, and its own `.env`'s."""

    exported: Mapping[str, str]
    dotenv: Mapping[str, str] = {}
    file: Path | None = None

    @classmethod
    def find(cls, exported: Mapping[str, str], folder: Path) -> "Shell":
        """Read the nearest `.env` at or above `folder`, as Inspect and python-dotenv do."""
        files = (each / ".env" for each in (folder, *folder.parents))
        file = next((each for each in files if each.is_file()), None)
        with suppress(OSError, UnicodeError):  # then the command cannot read it either
            values = dotenv_values(file).items() if file else ()
            return cls(dict(exported), {name: value for name, value in values if value}, file)
        return cls(dict(exported))

    @property
    def variables(self) -> dict[str, str]:
        """The variables that the command would see once it had loaded its `.env`."""
        in_vs_code = self.exported.get("TERM_PROGRAM") == "vscode"
        if in_vs_code or any(name in self.exported for name in _VS_CODE):
            return {**self.exported, **self.dotenv}
        return {**self.dotenv, **self.exported}


class Addresses(Struct, frozen=True):
    """The providers that an environment gives addresses for, by how likely each is a model API."""

    certain: frozenset[str]
    possible: frozenset[str]  # they look like a model's API, and may yet be some other service
    unlikely: frozenset[str]


def sort_addresses(
    env: Mapping[str, str], named: Collection[str], words: Sequence[str]
) -> Addresses:
    """Return the providers that `env` has addresses for, by how surely each serves models.

    Args:
        env: the variables that the gateway makes calls with.
        named: providers that the gateway's own folder names.
        words: the command, which may name a model as `--model openai-api/lab/ID`.
    """
    said = " ".join([*words, env.get("INSPECT_EVAL_MODEL", "")]).replace("-", "_")

    def is_named(provider: str) -> bool:
        return re.search(rf"(^|[ =,\"']){re.escape(provider)}/", said) is not None

    certain = {"anthropic", "openai", *named, *re.findall(r"openai_api\w*/(\w+)/", said)}
    for vendor in VENDORS:
        own = [*url_names(vendor.name), *_CLOUD_SETTINGS.get(vendor.name, ())]
        if vendor.address or vendor.cloud:
            own += key_names(vendor.name)
        if setting(env, *own) or (vendor.cloud and is_named(vendor.name)):
            certain.add(vendor.name)
    known = {name for provider in certain for name in url_names(provider)}
    others = {provider_of(name) for name, value in env.items() if value and name not in known} - {
        ""
    }
    certain |= {name for name in others if is_named(name) or re.fullmatch(_MODEL_SERVICES, name)}
    others -= certain
    possible = {n for n in others if _ENDS_LIKE_AN_API.fullmatch(setting(env, *url_names(n)))}
    return Addresses(frozenset(certain), frozenset(possible), frozenset(others - possible))


def provider_of(variable: str) -> str:
    """Return `my_lab` for `MY_LAB_BASE_URL`, and "" for a variable that is no such address."""
    found = _ADDRESS.fullmatch(variable)
    return found[1].lower() if found and not variable.startswith("INSPECT_") else ""


def client_variables(providers: Iterable[str], url: str, token: str) -> dict[str, str]:
    """Return the variables that point each provider's clients at the gateway."""
    variables = {"PANOPTES_GATEWAY_URL": url, "PANOPTES_GATEWAY_TOKEN": token}
    for provider in sorted(providers):
        # Each as its SDK wants it.
        is_bare = provider.startswith("anthropic") or provider.endswith("/azure")
        version = "" if is_bare and provider != "anthropic/vertex" else "/v1"
        variables |= dict.fromkeys(url_names(provider), f"{url}/{provider}{version}")
        keys = (name for name in key_names(provider) if not name.endswith("_TOKEN"))
        variables |= dict.fromkeys(keys, token)  # an SDK that has a token too may refuse the pair
    return variables


def google_login(url: str, token: str, folder: Path) -> dict[str, str]:
    """Write Google credentials that get their token from the gateway.

    Returns a dict of the environment variable that names the file. Vertex's client takes no key,
    and this way the command needs no real login.
    """
    login = {
        "type": "external_account_authorized_user",
        "token_url": f"{url}/token",
        **dict.fromkeys(("refresh_token", "client_id", "client_secret"), token),
    }
    (path := folder / "google.json").write_text(json.dumps(login), encoding="utf-8")
    return {"GOOGLE_APPLICATION_CREDENTIALS": str(path)}


def keys_to_withhold(
    env: Mapping[str, str], providers: Iterable[str] = (), *, capped: bool
) -> set[str]:
    """Return the names of the keys in `env` that could pay for a model's calls."""
    known = {name for each in (*providers, *(v.name for v in VENDORS)) for name in key_names(each)}
    kinds = (_MODEL_KEY, _GENERAL_KEY) if capped else (_MODEL_KEY,)
    return {n for n in env if env[n] and (n in known or any(kind.fullmatch(n) for kind in kinds))}


def command_environment(
    shell: Shell, pointed: Mapping[str, str], withheld: Mapping[str, str]
) -> dict[str, str]:
    """Return the environment for the user's program, with the gateway's `pointed` variables.

    The `withheld` API keys are removed, whatever variable holds them.
    """
    # A profile's name or a file's path is no secret, and may be part of an innocent value.
    secrets = [
        key.strip()
        for name, key in withheld.items()
        if len(key.strip()) >= 8 and not _NAMES_A_KEY.search(name)
    ]
    resources = ["ANTHROPIC_FOUNDRY_RESOURCE"] if "ANTHROPIC_FOUNDRY_BASE_URL" in pointed else []

    def is_withheld(name: str, value: str) -> bool:
        return name in withheld or name in resources or any(key in value for key in secrets)

    variables = dict(shell.exported)
    if any(name in pointed or is_withheld(name, value) for name, value in shell.dotenv.items()):
        # The command would load these over ours. So it is given the rest, and told not to load.
        variables = {name: value for name, value in shell.variables.items() if name not in _VS_CODE}
        variables["PYTHON_DOTENV_DISABLED"] = "1"
        if variables.get("TERM_PROGRAM") == "vscode":
            del variables["TERM_PROGRAM"]
    kept = {name: value for name, value in variables.items() if not is_withheld(name, value)}
    # A loader that goes ahead all the same passes over a variable that is set, if only to nothing.
    blanked = {name: "" for name, value in shell.dotenv.items() if is_withheld(name, value)}
    for name in ("NO_PROXY", "no_proxy"):  # or a proxy would be sent the prompts and the token
        given = variables.get(name) or variables.get(name.swapcase())
        kept[name] = f"{given},127.0.0.1" if given else "127.0.0.1"
    return blanked | kept | dict(pointed)


class Command:
    """The user's program, started when the engine first asks whether it is running."""

    def __init__(
        self, words: Sequence[str], env: Mapping[str, str], on_ready: Callable[[], None]
    ) -> None:
        self._words, self._env, self._on_ready = words, env, on_ready
        self._has_begun = False
        self._process: subprocess.Popen[bytes] | None = None

    def is_running(self) -> bool:
        """Start the program if need be, and return whether it runs. With no program, it is true."""
        if not self._has_begun:
            self._has_begun = True
            self._on_ready()
            self._process = subprocess.Popen(self._words, env=self._env) if self._words else None
        return self._process is None or self._process.poll() is None

    def end(self) -> int:
        """Stop the program if it outlasts the gateway, and return its exit code."""
        if self._process is None:
            return 0
        for stop in (self._process.terminate, self._process.kill):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_S)
            stop()
        code = self._process.wait()
        return code if code >= 0 else 128 - code
