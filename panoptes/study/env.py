"""A folder's `.env`, the shell's variables, and the rule for whose key goes where.

A study may come from somebody else, so its `.env` must not be able to steer the shell's keys. And
a study that has a key of its own must not be billed to whichever key the shell happens to hold.
"""

import logging
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import StringIO
from pathlib import Path
from threading import Lock
from urllib.parse import urlsplit

from dotenv.parser import parse_stream
from dotenv.variables import Variable, parse_variables

from panoptes.core.calls import ModelSpec
from panoptes.core.errors import InputError
from panoptes.providers.endpoints import key_names
from panoptes.providers.vendors import VENDORS, vendor_of
from panoptes.study.files import MB, read_text, write_whole

log = logging.getLogger("panoptes")

_CURLY = ("\u201c", "\u2018")
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)S?$|BEARER_TOKEN", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"://[^/:@]*:([^/@]+)@")
_LOGIN = re.compile(r"_(PROFILE|CREDENTIALS)$")  # these name a key that is kept on the machine
# These say who pays, so they go wherever the key goes.
_ACCOUNT = re.compile(r"_(KEY_ID|CUSTOM_HEADERS|ORG_ID)$|^OPENAI_PROJECT_ID$")
_ADDRESS = re.compile(r"_(BASE_URL|ENDPOINT|ENDPOINT_URL\w*|RESOURCE|AUTHORITY_HOST)$")
_PROXY = re.compile(r"(HTTPS?|ALL)_PROXY", re.IGNORECASE)
_AUTHORITIES = re.compile(r"SSL_CERT_(FILE|DIR)|\w+_CA_BUNDLE")
# These would choose the code that a worker runs, or the files in which it looks for keys.
_NEVER_READ = re.compile(r"PATH|HOME|PYTHON\w*|(DY)?LD_\w+")
_SUFFIX = re.compile(r"_(BASE_URL|(API|ADMIN)_KEY|AUTH_TOKEN|CUSTOM_HEADERS|[A-Z]+_ID|[A-Z]+)$")
# A cloud's variables have several prefixes, and its SDK can also find a login on the machine.
_CLOUDS = {
    "AWS": re.compile(r"AWS_|(ANTHROPIC|OPENAI)_BEDROCK_|BEDROCK_(ANTHROPIC|OPENAI)_"),
    "Google Cloud": re.compile(r"GOOGLE_(APPLICATION|VERTEX)_|ANTHROPIC_VERTEX_|VERTEX_ANTHROPIC_"),
    "Claude on Azure": re.compile(r"ANTHROPIC_(AZURE|FOUNDRY)_|AZURE(AI)?_ANTHROPIC_"),
    "GPT on Azure": re.compile(r"OPENAI_AZURE_|AZURE(AI)?_OPENAI_"),
    "Entra ID": re.compile(r"AZURE_(CLIENT|TENANT|AUTHORITY)_"),
}
_AWS_KEYS = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}
_NO_AWS_LOGIN = {  # or boto3, which reaches S3, would find the machine's own
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
}
_SAME_KEY = {"GOOGLE": "GEMINI", "GROK": "XAI"}  # each takes the other's


class Environment(dict[str, str]):
    """The variables that a folder's calls are made with, and where each came from.

    A service is a provider or a cloud. Its credentials all come from one place: from `.env` if
    that has any, and otherwise from the shell, unless only `.env` says where they would go.
    """

    def __init__(self, file: Path, shell: Mapping[str, str]) -> None:
        self.file = file
        self._outer = shell if isinstance(shell, Environment) else None  # another `.env` over it
        self.own, borrowed = _read_dotenv(file, shell)
        self._shell = {name: value for name, value in shell.items() if value} | borrowed
        self._leave_to_the_shell()
        self._rerouted = dict(self._reroutings())
        has_key = {_service(name) for name in self.own if _is_secret(name) or _LOGIN.search(name)}
        closed = has_key.union(self._rerouted)
        self.withheld = {
            name
            for name in self._shell.keys() - self.own.keys()
            if _is_credential(name) and _service(name) in closed
        }
        merged = {**shell, **borrowed, **self.own}
        if "AWS" in self._rerouted and not self.own.keys() >= _AWS_KEYS:
            merged |= _NO_AWS_LOGIN
        super().__init__({name: merged[name] for name in merged if name not in self.withheld})

    def __repr__(self) -> str:
        return f"Environment({self.file})"

    def origin(self, model: str) -> str | None:
        """Return a sentence on where the key and address for `provider/id` came from.

        It is `None` for the simulator, and if no variable concerns the provider. Raises
        `InputError` if a cloud's SDK would send this machine's login where only `.env` says.
        """
        if self._outer:
            self._outer.origin(model)  # it may refuse
        provider = ModelSpec(model).provider
        service = _service(re.sub(r"\W", "_", provider.upper()) + "_BASE_URL")
        names = sorted(name for name in {*self, *self.withheld} if _service(name) == service)
        keys = [name for name in names if self.get(name) and _is_credential(name)]
        addresses = [name for name in names if self.get(name) and _ADDRESS.search(name)]
        rerouted_by, cloud = self._rerouted.get(service), vendor_of(provider).cloud
        if cloud == "azure" and not any(map(self.get, key_names(provider))):
            rerouted_by = rerouted_by or self._rerouted.get("Entra ID")
        fix = f"Put a key in {self.file}, or export the same {rerouted_by} to send the shell's."
        if rerouted_by and cloud and not self._has_own_login(provider):
            cause = f"only this file sets {rerouted_by}, so this machine's login is not sent there"
            raise InputError(cause, where=self.file, fix=fix)
        if provider == "sim" or not (keys or addresses):
            return None
        sources = ", ".join(f"{name} from {self._source(name)}" for name in keys)
        sentence = f"{provider}: {sources or 'no key'}"
        for name in addresses:
            sentence += f", to {_host(self[name])} ({name} from {self._source(name)})"
        if not keys and (held := sorted(self.withheld.intersection(names))):
            return f"{sentence}. The shell's {held[0]} is not sent there. {fix}"
        return sentence

    def _has_own_login(self, provider: str) -> bool:
        """Return whether `.env` holds a key for a cloud, so that its SDK will look for no other."""
        cloud, filled = vendor_of(provider).cloud, {n for n in self.own if self.own[n].strip()}
        return (
            not filled.isdisjoint(key_names(provider))
            or (cloud == "bedrock" and filled >= _AWS_KEYS)
            or (cloud == "azure" and "AZURE_CLIENT_SECRET" in filled)
        )

    def _source(self, name: str) -> str:
        """Return where a variable came from: the path of a `.env` file, or "the shell"."""
        if name in self.own:
            return str(self.file)
        return self._outer._source(name) if self._outer else "the shell"

    def _leave_to_the_shell(self) -> None:
        """Drop the `.env` variables that may not override the shell's.

        Those are proxy and `PANOPTES_` settings, and those of providers relayed by a gateway.
        """
        gateway = self._shell.get("PANOPTES_GATEWAY_URL")
        relayed = {
            _service(name)
            for name, value in self._shell.items()
            if gateway and _ADDRESS.search(name) and value.startswith(f"{gateway}/")
        }
        for name in list(self.own):
            is_machines = name.startswith("PANOPTES_") or _is_proxy_setting(name)
            if _service(name) in relayed or (is_machines and name in self._shell):
                del self.own[name]

    def _reroutings(self) -> Iterator[tuple[str, str]]:
        """Yield (service, variable name) where `.env` alone redirects or proxies its requests."""
        addresses = defaultdict[str, list[str]](list)
        for name, value in self._shell.items():
            if _ADDRESS.search(name):
                addresses[_service(name)].append(value)
        for name, value in self.own.items():
            if _ADDRESS.search(name):
                trusted = (*addresses[_service(name)], *_vendor_addresses(name))
                if _scheme_and_server(value) not in map(_scheme_and_server, trusted):
                    yield _service(name), name
        # A proxy reads what is sent in the clear, and all else if its certificate is trusted too.
        for proxy in filter(_PROXY.fullmatch, self.own):
            reads_tls = any(map(_AUTHORITIES.fullmatch, self.own))
            for service in {_service(name) for name in self._shell if _is_credential(name)}:
                if reads_tls or any(url.startswith("http:") for url in addresses[service]):
                    yield service, proxy


# What each open `exported` block has changed in `os.environ`, and the values that it replaced.
_exports: list[dict[str, str | None]] = []
_replaced: dict[str, str | None] = {}
_exporting = Lock()


def environment(folder: Path, shell: Mapping[str, str] | None = None) -> Environment:
    """Return the variables of `folder/.env` and of the shell, and have git ignore that file."""
    with _exporting:
        shell = _shell() if shell is None else shell
    found = Environment(folder / ".env", shell)
    if found.file.is_file():
        ignore_dotenv(folder)
    return found


def announce_keys(env: Mapping[str, str], models: Iterable[str]) -> None:
    """Say where the key for each `provider/id` came from, or refuse if it is not safe to use."""
    if not isinstance(env, Environment):
        return
    if secrets_among(env.own):
        refuse_exposed_dotenv(env.file.parent)
    for sentence in dict.fromkeys(filter(None, map(env.origin, models))):
        log.info("%s", sentence)


def secrets_among(env: Mapping[str, str]) -> dict[str, str]:
    """Return the keys and passwords in `env`, by the name of their variable."""
    urls = {name: _PASSWORD_IN_URL.search(value) for name, value in env.items()}
    named = {name: value for name, value in env.items() if value and _is_secret(name)}
    return {name: found[1] for name, found in urls.items() if found} | named


@contextmanager
def exported(env: Mapping[str, str], prefixes: tuple[str, ...] = ("",)) -> Iterator[None]:
    """Make `os.environ` agree with `env` for a while, for plugins and boto3, which look only there.

    Only the variables that start with one of `prefixes` are changed.
    """
    with _exporting:
        shell = _shell()
        withheld = env.withheld if isinstance(env, Environment) else ()
        changes = {
            name: env.get(name)
            for name in (*env, *withheld)
            if name.startswith(prefixes) and env.get(name) != shell.get(name)
        }
        for name, value in changes.items():
            if any(other.get(name, value) != value for other in _exports):
                raise InputError(
                    f"another run in this process has a different {name}, and a plugin can read "
                    "it only from the environment that they share",
                    fix="Run the two in turn, or in separate processes.",
                )
        _exports.append(changes)
        for name, value in changes.items():
            _replaced[name] = shell.get(name)
            _set_variable(name, value)
    try:
        yield
    finally:
        with _exporting:
            _exports.remove(changes)
            for name in set(changes).difference(*_exports):
                _set_variable(name, _replaced.pop(name))


def _set_variable(name: str, value: str | None) -> None:
    """Set a variable of this process, or remove it if `value` is `None`."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _shell() -> dict[str, str]:
    """Return the process's variables as they were before any `exported` block changed them."""
    merged = {**os.environ, **_replaced}
    return {name: value for name, value in merged.items() if value is not None}


def _service(name: str) -> str:
    """Return the provider or cloud that a variable belongs to: `MY_LAB` for `MY_LAB_API_KEY`."""
    for cloud, prefixes in _CLOUDS.items():
        if prefixes.match(name):
            return cloud
    prefix = _SUFFIX.sub("", name)
    return _SAME_KEY.get(prefix, prefix)


def _is_secret(name: str) -> bool:
    """Return whether a variable's name says that it holds a key, a token or a password."""
    return _SECRET_NAME.search(name) is not None


def _is_credential(name: str) -> bool:
    """Return whether a variable holds a key, names a login, or says which account pays."""
    return any(kind.search(name) for kind in (_SECRET_NAME, _LOGIN, _ACCOUNT))


def _is_proxy_setting(name: str) -> bool:
    """Return whether a variable names a proxy, or the certificates to trust."""
    return bool(_PROXY.fullmatch(name) or _AUTHORITIES.fullmatch(name))


def _vendor_addresses(name: str) -> list[str]:
    """Return the official address of the provider that a variable belongs to, if we know it."""
    service = _service(name)
    return [one.address for one in VENDORS if one.address and one.name.upper() == service]


def _scheme_and_server(address: str) -> tuple[str, str]:
    """Return an address's scheme and server. A name that is no URL stands for itself."""
    try:
        url = urlsplit(address.strip().lower())
    except ValueError:
        return "", address
    return url.scheme, url.netloc or address


def _host(address: str) -> str:
    """Return only the server of an address, since the rest of it may hold a key."""
    scheme, server = _scheme_and_server(address)
    return server.rpartition("@")[2] if scheme.startswith("http") else "its address"


def _read_dotenv(path: Path, shell: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return two dicts: a `.env` file's own values, and API keys it copies with `${NAME}`."""
    own: dict[str, str] = {}
    borrowed: dict[str, str] = {}
    if not path.is_file():  # a virtual environment often has this name
        return own, borrowed
    for entry in parse_stream(StringIO(read_text(path, MB))):
        line = entry.original.string
        blank = line[: len(line) - len(line.lstrip())].count("\n")
        where = f"{path}, line {entry.original.line + blank}"  # its text may hold a key
        has_value = entry.value is not None and not entry.value.startswith(_CURLY)
        if entry.error or (entry.key and not has_value) or "\0" in line:
            fix = "Write NAME=value, with straight quotes or none, or start the line with #."
            raise InputError("this line is not a setting", where=where, fix=fix)
        if not entry.key or not entry.value or _NEVER_READ.fullmatch(entry.key):
            continue
        parts, known = list(parse_variables(entry.value)), {**shell, **borrowed, **own}
        taken = [p.name for p in parts if isinstance(p, Variable) and p.name not in own]
        value = "".join(part.resolve(known) for part in parts)
        if any(known.get(name) for name in taken) and _is_secret(entry.key):
            own.pop(entry.key, None)
            borrowed[entry.key] = value
        elif keys := secrets_among({name: known.get(name, "") for name in taken}):
            cause = f"this would put the shell's {min(keys)} in {entry.key}"
            raise InputError(cause, where=where, fix="Write the value itself.")
        elif value:
            own[entry.key] = value
    return own, borrowed


def ignore_dotenv(folder: Path) -> None:
    """Add `.env` to the folder's `.gitignore`, unless git ignores it already."""
    path = folder / ".gitignore"
    with suppress(OSError):  # a read-only study can still be read
        content = path.read_bytes() if path.is_file() else b""
        answer = _git(folder, "check-ignore", "--quiet", "--no-index", ".env")
        # Outside a repository git has no answer, and one made later will go by this file.
        if answer == 0 or (answer != 1 and b".env" in content.splitlines()):
            return
        if content and not content.endswith(b"\n"):
            content += b"\n"
        write_whole(path, content + b".env\n")


def refuse_exposed_dotenv(folder: Path) -> None:
    """Raise `InputError` if `git add -A` would still stage the folder's `.env`."""
    if _git(folder, "ls-files", "--error-unmatch", ".env") == 0:
        cause = "this holds keys, and git tracks it"
        fix = "Run `git rm --cached .env` there, and replace any key that has been pushed."
    elif _git(folder, "check-ignore", "--quiet", ".env") == 1:
        cause = "this holds keys, and git would commit it"
        fix = f"Add the line .env to {folder / '.gitignore'}, which Panoptes could not write."
    else:
        return
    raise InputError(cause, where=folder / ".env", fix=fix)


def _git(folder: Path, *arguments: str) -> int | None:
    """Run git in `folder` with its fsmonitor hook off, and return the exit code, or `None`.

    It is `None` if git is missing or hangs. A folder from elsewhere must not be able to run a hook.
    """
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    try:
        return subprocess.run(command, cwd=folder, capture_output=True, timeout=10).returncode
    except (OSError, subprocess.TimeoutExpired):
        return None
