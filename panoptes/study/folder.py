"""Opening a study's folder, hashing its specs, and starting a new study from an example."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct, structs

from panoptes.core.calls import Limits, ModelSpec, Price
from panoptes.core.errors import InputError
from panoptes.core.records import fingerprint, model_hash
from panoptes.core.sources import Job, Source, Terms
from panoptes.core.specs import FamilySpec, StudySpec
from panoptes.core.text import choose_from, listed
from panoptes.study import EXAMPLES
from panoptes.study.env import environment, ignore_dotenv
from panoptes.study.files import named_file, read_text, write_whole
from panoptes.study.logs import Logs, with_logged_hash
from panoptes.study.templates import included_files
from panoptes.study.toml import place, raise_all, read_toml

_PROVIDER = re.compile(r"[a-z][a-z0-9_/-]*")
_SECRET_NAME = re.compile(r"(.*[_-])?(api[_-]?key|auth[_-]token|authorization)", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"(Bearer |sk-)[\w-]{20}")
_KEY_FIX = "Keys never go in a spec. Put it in .env, as in OPENAI_API_KEY=..."
_URL_FIX = 'An address goes in .env: for model = "lab/x", LAB_BASE_URL=...'
_OPTIONS = ("temperature", "top_p", "top_k", "stop", "reasoning", "reasoning_effort", "thinking")

# For `read_toml`: the keys that people expect a model's entry to have.
MODEL_HINTS: dict[str, str] = {
    **dict.fromkeys(("api_key", "apikey", "key", "token", "auth_token"), _KEY_FIX),
    **dict.fromkeys(("base_url", "api_base", "url", "endpoint", "host"), _URL_FIX),
    **{key: f"It goes in a model's options: options = {{ {key} = ... }}." for key in _OPTIONS},
    **{
        key: f"It goes in a model's limits: limits = {{ {key} = ... }}."
        for key in Limits.__struct_fields__
    },
    "provider": 'The provider is the first part of the model: model = "openai/gpt-5".',
}


def check_model(model: ModelSpec, path: Path | str, *keys: str) -> None:
    """Raise `InputError` if a model's name is malformed or its options hold an API key.

    `path` and `keys` say where it is declared, for the message.
    """
    raise_all(list(_errors_in_model(model, path, keys)))


def _errors_in_model(
    model: ModelSpec, path: Path | str, keys: tuple[str, ...]
) -> Iterator[InputError]:
    """Yield an error for a malformed model name, and for each key in the model's options."""
    where = place(path, *keys, "model")
    if _SECRET_VALUE.search(model.model):
        yield InputError("this looks like a key", where=where, fix=_KEY_FIX)
    elif "://" in model.model:
        yield InputError("this is an address", where=where, fix=_URL_FIX)
    elif not model.model_id or not model.provider:
        yield InputError(
            f'"{model.model}" does not name both a provider and a model',
            where=where,
            fix='Write "provider/model", as in "anthropic/claude-sonnet-5-5" or "sim/demo".',
        )
    elif not _PROVIDER.fullmatch(model.provider) or re.search(r"^\s|\s$", model.model_id):
        yield InputError(
            f'"{model.model}" is not of the form provider/model',
            where=where,
            fix="Write the provider in lower-case letters, digits, - and _, and leave out spaces.",
        )
    for inner in _secret_options(model.options):
        where = place(path, *keys, "options", *inner)
        yield InputError("this is a key, and options are logged", where=where, fix=_KEY_FIX)


def _secret_options(options: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    """Yield the path of each option, at any depth, that looks like an API key."""
    for name, value in options.items():
        if isinstance(value, dict):
            yield from ((name, *inner) for inner in _secret_options(value))
        elif isinstance(value, str) and (
            _SECRET_NAME.fullmatch(name) or _SECRET_VALUE.match(value)
        ):
            yield (name,)


M = TypeVar("M", bound=ModelSpec)

SPEC_NAME = "study.toml"

_STUDY_HINTS = MODEL_HINTS | {
    "budget": 'Did you mean "budget_usd"?',
    "repeats": 'Did you mean "epochs"?',
    "family": 'Write families = ["FILE.toml"].',
}
_FAMILY_HINTS = {
    "prompt": 'Did you mean "template"?',
    "system_prompt": 'Did you mean "system"?',
    "turns": 'Did you mean "follow_ups", the turns after the first?',
    "template_file": 'Write template = { file = "NAME.jinja" }.',
    "system_file": 'Write system = { file = "NAME.jinja" }.',
    "epochs": f"It belongs in {SPEC_NAME}.",
    "rounds": 'Did you mean "repeat"?',
    "image": 'Write images = ["FILE.png"].',
    "partners": f"It belongs in {SPEC_NAME}.",
    "models": f"It belongs in {SPEC_NAME}.",
}


class Study(Struct, frozen=True):
    """A study's folder, with its `study.toml` read and checked."""

    root: Path
    spec: StudySpec

    @property
    def path(self) -> Path:
        """The path of `study.toml`."""
        return self.root / SPEC_NAME

    @property
    def logs(self) -> Logs:
        """The study's logs."""
        return Logs(self.root)

    @property
    def derived(self) -> Path:
        """The folder for everything that can be made again from the specs and logs."""
        return self.root / "derived"

    @property
    def is_gateway(self) -> bool:
        """Whether the study only relays other programs' calls, and has no families of its own."""
        return not self.spec.families and self.logs.path("gateway").exists()

    @property
    def prices(self) -> dict[str, Price]:
        """The prices that the spec states, by `provider/id`."""
        return {model.model: model.price for _, model in _declared_models(self.spec) if model.price}

    def families(self) -> Iterator[tuple[Path, FamilySpec]]:
        """Read each family's file, and yield its path and contents."""
        for name in self.spec.families:
            path = named_file(self.root, name)
            yield path, read_toml(path, FamilySpec, _FAMILY_HINTS)

    def files_of(self, path: Path, family: FamilySpec) -> list[Path]:
        """Return a family's own file, and the files that it names or includes."""
        named = (named_file(path.parent, name) for name in family.files())
        return [path, *filter(Path.is_file, named), *included_files(family.texts(), path)]

    def files(self) -> tuple[Path, ...]:
        """Return the study's specs, and every template, schema and table that they read."""
        paths = [self.path]
        for path, family in self.families():
            paths += self.files_of(path, family)
        named = filter(None, (self.spec.codebook, self.spec.analysis.reference))
        paths += (named_file(self.root, name) for name in named)
        return tuple(path for path in dict.fromkeys(paths) if path.is_file())

    def job(self, sources: tuple[Source, ...]) -> Job:
        """Return a job that runs `sources` with this study's logs, `.env`, budget and prices."""

        def read_terms() -> Terms:
            """Read the budget and limits from `study.toml` as it is now."""
            spec = open_study(self.root).spec
            partners = {partner_name(n): m for n, m in (spec.models | spec.partners).items()}
            models = {**spec.coders, **partners}
            if any(source.log == "responses" for source in sources):
                models |= spec.models
            return Terms(spec.budget_usd, {name: model.limits for name, model in models.items()})

        env, spec, files = environment(self.root), self.spec, self.files()
        return Job(
            self.root,
            sources,
            env,
            spec.budget_usd,
            self.prices,
            files,
            read_terms,
            allow=spec.allow,
        )


def partner_name(name: str) -> str:
    """Return the name that a run gives to a model which plays in a game and is not under study."""
    return f"{name} (partner)"


def logs_of(folder: str | Path) -> Logs:
    """Return the logs of a study or of a monitor's work folder, even while a spec is invalid."""
    root = Path(folder)
    root = root.parent if root.name == SPEC_NAME else root
    if not ((root / SPEC_NAME).exists() or (root / "logs").is_dir()):
        fix = "Name a study's folder, or a monitor's work folder."
        raise InputError("there is no study here", where=root, fix=fix)
    return Logs(root)


def open_study(path: str | Path) -> Study:
    """Read and check the `study.toml` in a folder, and return the study."""
    root = Path(path)
    if root.name == SPEC_NAME and root.is_file():
        root = root.parent
    file = root / SPEC_NAME
    if not file.exists():
        if root.is_file():
            raise InputError("this is a file", where=root, fix="Name the study's folder.")
        cause = f"there is no {SPEC_NAME} here" if root.exists() else "there is no such folder"
        fix = "Name a study's folder, or make one with `panoptes init DIR`."
        raise InputError(cause, where=root, fix=fix)
    spec = read_toml(file, StudySpec, _STUDY_HINTS)
    raise_all(
        [*_model_faults(spec, file), *_duplicate_models(spec, file), *_price_conflicts(spec, file)]
    )

    def complete(model: M, name: str) -> M:
        """Return the model with its pool's limits, and the hash that it was first run under."""
        pooled = structs.replace(model, limits=spec.pools[model.pool]) if model.pool else model
        return with_logged_hash(pooled, name, Logs(root))

    models = {name: complete(model, name) for name, model in spec.models.items()}
    coders = {name: complete(coder, name) for name, coder in spec.coders.items()}
    partners = {name: complete(model, partner_name(name)) for name, model in spec.partners.items()}
    return Study(root, structs.replace(spec, models=models, partners=partners, coders=coders))


def _declared_models(spec: StudySpec) -> Iterator[tuple[tuple[str, str], ModelSpec]]:
    """Yield ((table, name), model) for each model, partner and model coder in `study.toml`."""
    yield from ((("models", name), model) for name, model in spec.models.items())
    yield from ((("partners", name), model) for name, model in spec.partners.items())
    yield from ((("coders", name), coder) for name, coder in spec.coders.items() if coder.model)


def _model_faults(spec: StudySpec, file: Path) -> Iterator[InputError]:
    """Yield an error for each model in `study.toml` with a bad name, setting or pool."""
    for name in spec.models:
        if not name.strip() or name == "all":
            cause = f'"{name}" cannot name a model in reports'
            yield InputError(cause, where=place(file, "models", name), fix="Rename it.")
    for name in spec.partners.keys() & spec.models.keys():
        fix = "A model under study can play under its own name: remove this one, or rename it."
        yield InputError("a model has this name", where=place(file, "partners", name), fix=fix)
    for keys, model in _declared_models(spec):
        try:
            check_model(model, file, *keys)
        except InputError as error:
            yield error
        if model.pool is not None and model.pool not in spec.pools:
            cause = f'there is no pool "{model.pool}"'
            add = f"Add [pools.{model.pool}] with the limits that its models share."
            fix = choose_from(model.pool, spec.pools) if spec.pools else add
            yield InputError(cause, where=place(file, *keys, "pool"), fix=fix)
        elif model.pool and model.limits != Limits():
            yield InputError(
                "a model in a pool has the pool's limits",
                where=place(file, *keys, "limits"),
                fix=f"Move these to [pools.{model.pool}], or leave the pool.",
            )


def _duplicate_models(spec: StudySpec, file: Path) -> Iterator[InputError]:
    """Yield an error for each model that repeats another, and so would share all its answers."""
    names: dict[str, str] = {}
    for name, model in spec.models.items():
        if (first := names.setdefault(model_hash(model), name)) != name:
            yield InputError(
                f'this has the same model, api, max_tokens and options as "{first}"',
                where=place(file, "models", name),
                fix="Remove one or make them differ. For more answers, raise `epochs`.",
            )


def _price_conflicts(spec: StudySpec, file: Path) -> Iterator[InputError]:
    """Yield an error for each entry that gives a model another price than an earlier entry does."""
    stated: dict[str, tuple[str, Price]] = {}
    for keys, model in _declared_models(spec):
        if model.price:
            first, price = stated.setdefault(model.model, (".".join(keys), model.price))
            if price != model.price:
                yield InputError(
                    f"{first} gives {model.model} another price",
                    where=place(file, *keys, "price"),
                    fix="A model has one price: state it once.",
                )


def family_hashes(study: Study) -> dict[str, str]:
    """Return a hash of each family's file and the files that it names, by the family's name."""
    return {
        family.name: fingerprint(*map(file_hash, study.files_of(path, family)))
        for path, family in study.families()
    }


def file_hash(path: Path) -> str:
    """Return the hash of a file's content, or of its original if it is a package's trimmed copy."""
    own, note = _content_hash(path), _note_beside(path)
    if not note.is_file():
        return own
    copy, _, original = read_text(note).strip().partition(" ")
    return original if copy == own else own


def note_original(copy: Path, original: Path) -> None:
    """Write a note beside `copy` that makes `file_hash` give it the hash of `original`.

    Frozen plans and early stops, which recorded that hash, then still hold.
    """
    if (own := _content_hash(copy)) != (theirs := file_hash(original)):
        _note_beside(copy).write_text(f"{own} {theirs}\n", encoding="utf-8")


def _note_beside(path: Path) -> Path:
    """Return the path of the note that holds the hash of a packaged file's original."""
    return path.with_name(f"{path.name}.original")


def _content_hash(path: Path) -> str:
    """Return a file's hash, ignoring line endings, and in TOML also comments and labels."""
    if path.suffix.lower() == ".toml":
        spec = _without_labels(tomllib.loads(read_text(path)))
        return fingerprint(repr(spec))  # in order, as levels have one
    return sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _without_labels(spec: dict[str, Any]) -> dict[str, Any]:
    """Return a family or a codebook less the words that only a report uses."""
    for key in ("labels", "level_labels"):
        spec.pop(key, None)
    for code in spec.get("codes", {}).values():
        for key in ("label", "value_labels"):
            code.pop(key, None)
    return spec


_MADE_BY_USE = frozenset(("__pycache__", ".env", "logs", "derived", "coding", "keys"))
_GITIGNORE = b".env\nderived/\nlogs/.*\n"


def copy_example(example: str, folder: Path) -> list[Path]:
    """Copy an example into `folder`, unless that would overwrite a file. Returns the new files."""
    if example not in EXAMPLES:
        raise InputError(f'there is no example "{example}"', fix=choose_from(example, EXAMPLES))
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise InputError("this is a file, or inside one", where=folder, fix="Name a folder.")
    files = _example_files(example)
    for name in (".env.example", ".gitignore"):
        if (folder / name).exists():
            del files[name]
    if taken := [name for name in files if (folder / name).exists()]:
        fix = "Name a new or empty folder."
        raise InputError(f"this already has {listed(taken)}", where=folder, fix=fix)
    for name, content in files.items():
        write_whole(folder / name, content)
    ignore_dotenv(folder)
    return [folder / name for name in files]


def empty_study(folder: Path) -> Study:
    """Return the study that `start_empty_study` would make, without writing anything."""
    codebook = "codebook.toml" if (folder / "codebook.toml").exists() else None
    return Study(folder, StudySpec(codebook=codebook))


def start_empty_study(folder: Path) -> None:
    """Write a `study.toml` with no families or models, for a study of imported answers."""
    unused = "" if empty_study(folder).spec.codebook else "# "
    text = (
        "# Imported answers need no families or models. To code them, name a codebook.\n"
        f'{unused}codebook = "codebook.toml"\n'
    )
    write_whole(folder / SPEC_NAME, text.encode())


def _example_files(example: str) -> dict[str, bytes]:
    """Return the content of each file that a new copy of an example has, by its path."""
    package = Path(__file__).parent.parent
    # A wheel has them inside the package; a checkout has them beside it.
    root = package / "specs" if (package / "specs").is_dir() else package.parent / "specs"
    names = sorted(path.relative_to(root / example) for path in (root / example).rglob("*"))
    files = {
        name.as_posix(): (root / example / name).read_bytes()
        for name in names
        if (root / example / name).is_file() and _MADE_BY_USE.isdisjoint(name.parts)
    }
    files.setdefault(".env.example", (root / "ca_geo" / ".env.example").read_bytes())
    return files | {".gitignore": _GITIGNORE}
