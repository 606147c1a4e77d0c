"""One vignette's conversation, with what its levels decide: who plays, and what may be asked."""

import warnings
from collections.abc import Iterator
from hashlib import sha256
from io import BytesIO
from math import isfinite, isqrt
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from panoptes.core.calls import Image, Level, ModelSpec, Params, Schema, Tool, media_type
from panoptes.core.codebook import Code, Value
from panoptes.core.errors import InputError
from panoptes.core.records import ResponseRecord
from panoptes.core.text import choose_from, clipped
from panoptes.core.vignettes import SUBJECT
from panoptes.generation.factors import Scope
from panoptes.generation.family import Family
from panoptes.generation.outline import Player, Step
from panoptes.generation.space import Coordinates
from panoptes.study.files import MB, named_file
from panoptes.study.folder import Study
from panoptes.study.templates import Expression, Template
from panoptes.study.toml import place

MAX_IMAGE_BYTES = 5 * MB
# Of one conversation, since a request carries those of the turns before it.
MAX_IMAGES, MAX_BYTES_IN_ALL = 100, 20 * MB


class ImageFiles:
    """The images that a study shows. Each is read for its hash, and again when it is sent."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}  # by SHA-256
        self.paths: dict[str, Path] = {}
        self._images: dict[tuple[Path, str], Image] = {}

    def named(self, folder: Path, name: str, where: object) -> Image:
        """Return the image in the file `name`, described but without its bytes."""
        if (folder, name) not in self._images:
            path = named_file(folder, name)
            data = _read(path, name, where)
            if not (kind := media_type(data)):
                cause = f'"{name}" is not a PNG, JPEG, GIF or WebP image'
                raise InputError(cause, where=where, fix="The APIs take no other: convert it.")
            digest = sha256(data).hexdigest()
            self.sizes[digest], self.paths[digest] = len(data), path
            self._images[folder, name] = Image(
                kind, b"", digest, len(data), _longest_side(data), name
            )
        return self._images[folder, name]

    def read(self, digest: str) -> bytes:
        """Return the bytes of the image with this hash, and refuse a file that has changed."""
        path = self.paths[digest]
        if sha256(data := _read(path, path.name, path)).hexdigest() != digest:
            raise InputError("this image changed during the run", where=path, fix="Run again.")
        return data


def _longest_side(data: bytes) -> int:
    """Return an image's longest side in pixels, or 0 if its header cannot be read."""
    from PIL import Image as Pillow

    try:
        with warnings.catch_warnings(action="ignore", category=Pillow.DecompressionBombWarning):
            return max(Pillow.open(BytesIO(data)).size)
    except Pillow.DecompressionBombError:  # it has over twice this many pixels
        return isqrt(2 * (Pillow.MAX_IMAGE_PIXELS or 0))
    except (OSError, ValueError):
        return 0


def _read(path: Path, name: str, where: object) -> bytes:
    """Return an image file's bytes, and refuse one that is missing or too large."""
    try:
        if not path.is_file():
            fix = "The path starts at the family's folder. An address on the web is not fetched."
            raise InputError(f'there is no image "{name}"', where=where, fix=fix)
        if (size := path.stat().st_size) > MAX_IMAGE_BYTES:
            cause = f'"{name}" has {size / MB:,.1f} MB, and the limit is {MAX_IMAGE_BYTES // MB} MB'
            fix = "Scale it down: models see no more than about 2,000 pixels a side."
            raise InputError(cause, where=where, fix=fix)
        return path.read_bytes()
    except OSError as error:
        raise InputError(f'cannot read "{name}" ({error.strerror})', where=where) from None


class CodeReader(Protocol):
    """Reads codes off an answer at no cost, so that a later turn can depend on them."""

    def codes(self) -> tuple[Code, ...]:
        """Return the codebook's codes. Raises `InputError` if it or a rule has a fault."""

    def read(self, record: ResponseRecord, follow_up: int, *, as_0_2: bool) -> dict[str, Value]:
        """Return the codes that can be read in an answer, by name, or those that 0.2 read."""


class Resources:
    """The models, rules and images of one study. With no `rules`, no turn can read a code."""

    def __init__(self, study: Study, rules: CodeReader | None) -> None:
        self.study, self._rules = study, rules
        self.models = study.spec.models | study.spec.partners
        self.images = ImageFiles()

    @property
    def rules(self) -> CodeReader:
        """The reader of the study's rule codes."""
        assert self._rules, "a design whose turns read codes must be loaded with a rule reader"
        return self._rules

    def check(self, family: Family) -> None:
        """Refuse a code that no rule reads, and a name that could mean two players."""
        ruled = list(dict.fromkeys(n for c in self.study.spec.coders.values() for n in c.rules))
        for name, where in (read for t in family.templates for read in family.names.codes(t)):
            if name not in ruled:
                fix = f"Add rules.{name} to a [coders.NAME] in study.toml."
                cause = f'no rule coder reads the code "{name}"'
                raise InputError(cause, where=where, fix=choose_from(name, ruled) if ruled else fix)
        if self._rules and any(map(family.names.reacts, family.templates)):
            self.rules.codes()  # now, or a fault in them would pass for an unreadable answer
        for name in family.spec.scripts.keys() & self.models.keys():
            where = place(family.path, "scripts", name)
            raise InputError("a model has this name too", where=where, fix="Rename one.")

    def read_codes(self, record: ResponseRecord, follow_up: int, as_0_2: bool) -> dict[str, Value]:
        """Return what the rules read in an answer, in the form that a template prints."""
        read = self.rules.read(record, follow_up, as_0_2=as_0_2)
        return {name: _whole(value) for name, value in read.items()}


def _whole(value: Value) -> Value:
    """Return a code's value as a template should print it: an offer of 5 as 5, not as 5.0."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value) if isinstance(value, str) else value


MAX_TURNS = 1000


class Seat(Struct, frozen=True, kw_only=True):
    """A player of one vignette. With no `script` or `partner`, it is the model under study."""

    name: str
    played_by: str
    script: Template | None
    partner: ModelSpec | None
    system: str | None
    prelude: tuple[str, ...]
    schema: Schema | None
    tools: tuple[Tool, ...]
    history: bool


class SeatPrompt(Struct, frozen=True):
    """What one seat may be asked in a turn. It has no `text` yet if it reads an answer."""

    seat: Seat
    template: Template
    text: str | None = None
    images: tuple[Image, ...] = ()


class Turn(Struct, frozen=True):
    """One repetition of the first prompt or a follow-up, with what each seat may be asked."""

    step: Step
    round: int
    prompts: tuple[SeatPrompt, ...]
    when: Expression | None  # if it is yet to be decided whether the turn is played


class Setup:
    """The seats, starting state and turns of one vignette's conversation.

    Making one raises `InputError` for any fault that shows before the first answer.
    """

    def __init__(self, family: Family, cell: Coordinates, resources: Resources) -> None:
        self.family, self.resources, self._cell = family, resources, cell
        self.vignette_id, self.params = family.vignette_id(cell), family.space.params(cell)
        outline = family.outline
        try:
            self._scope = family.scope(cell)
            self.options = family.options(self._scope)
            self.seats = {name: self._seat(name, each) for name, each in outline.players.items()}
            self.state: Params = {
                name: self.state_value(start, {}) if isinstance(start, Expression) else start
                for name, start in outline.state.items()
            }
            self.turns = [turn for step in outline.steps for turn in self._turns(step)]
            self._check()
        except InputError as error:
            raise self.fault(error) from None

    def fault(self, error: InputError) -> InputError:
        """Return `error` with this vignette's id added."""
        return InputError(f"{error} (In the vignette {self.vignette_id}.)")

    @property
    def max_calls(self) -> int:
        """The most calls that it can take, with every `when` true and every tool round used."""
        seats = (p.seat for turn in self.turns for p in turn.prompts if not p.seat.script)
        tools, rounds = self.family.outline.tools, self.family.spec.max_tool_rounds
        return sum(1 + rounds * any(tools[t.name].result for t in seat.tools) for seat in seats)

    def render(self, template: Template, given: Scope) -> str:
        """Render a template with the vignette's levels and the conversation's `given` names."""
        return template.render(self.family.scope_for(template, self._cell, self._scope, given))

    def prompt(self, template: Template, given: Scope) -> str:
        """Render a template as a prompt, and refuse an empty one."""
        if not (text := self.render(template, given)).strip():
            fix = "A model cannot be asked nothing: fill in the text, or skip the turn with `when`."
            raise InputError("the text is empty", where=template.where, fix=fix)
        return text

    def evaluate(self, expression: Expression, given: Scope) -> Any:
        """Return an expression's value, with the vignette's levels and the `given` names."""
        scope = self.family.scope_for(expression, self._cell, self._scope, given)
        return expression.evaluate(scope)

    def state_value(self, expression: Expression, given: Scope) -> Level:
        """Return an expression's value as a state, which is a number, a text or a boolean."""
        value = self.evaluate(expression, given)
        if isinstance(value, str):
            return "".join(value)  # the plain text of a wording
        if isinstance(value, int | float) and abs(value) < 2**63 and isfinite(value):
            return value
        cause = "a state is a number, a text, or true or false, and this gives none"
        raise InputError(cause, where=expression.where, fix="Give each part a state of its own.")

    def _seat(self, name: str, player: Player) -> Seat:
        """Return who plays a seat in this vignette, with its system prompt and tools."""
        outline, models, given = self.family.outline, self.resources.models, {"player": name}
        played_by = self.render(player.played_by, {}).strip()
        if played_by not in (known := [SUBJECT, *outline.scripts, *models]):
            raise InputError(
                f'there is no script, model or partner "{clipped(played_by)}"',
                where=player.played_by.where,
                fix=choose_from(played_by, known),
            )
        system = self.render(player.system, given) if player.system else ""
        tools = ((each, outline.tools[each]) for each in player.tools)
        return Seat(
            name=name,
            played_by=played_by,
            script=outline.scripts.get(played_by),
            partner=None if played_by == SUBJECT else models.get(played_by),
            system=system if system.strip() else None,
            prelude=tuple(self.prompt(line, given) for line in outline.prelude),
            schema=player.schema,
            tools=tuple(Tool(n, self.render(t.description, {}), t.parameters) for n, t in tools),
            history=player.history,
        )

    def _turns(self, step: Step) -> Iterator[Turn]:
        """Yield a turn for each round of a step that the levels do not already rule out."""
        reacts = self.family.names.reacts(step.when)
        for round_ in range(1, self._repeat(step) + 1):
            when = step.when if step.number or round_ > 1 else None
            if when and not reacts and not self.evaluate(when, {"round": round_}):
                return
            prompts = (self._prompt(step, round_, self.seats[name]) for name in step.templates)
            yield Turn(step, round_, tuple(prompts), when if reacts else None)

    def _repeat(self, step: Step) -> int:
        """Return how many rounds a step has in this vignette, up to one past the limit."""
        if isinstance(step.repeat, int):
            return min(step.repeat, MAX_TURNS + 1)
        value = self.evaluate(step.repeat, {})
        spelt = str(getattr(value, "level", value)).strip().removesuffix(".0")
        least = 0 if step.number else 1
        if not (spelt.isdecimal() and len(spelt) < 10 and int(spelt) >= least):
            cause = f'this must give a whole number from {least}, not "{clipped(spelt)}"'
            raise InputError(cause, where=step.repeat.where)
        return min(int(spelt), MAX_TURNS + 1)

    def _prompt(self, step: Step, round_: int, seat: Seat) -> SeatPrompt:
        """Return what a seat is asked in one round, rendered unless it reads an answer."""
        if seat.script:
            return SeatPrompt(seat, seat.script)
        template, given = step.templates[seat.name], {"round": round_, "player": seat.name}
        text = None if self.family.names.reacts(template) else self.prompt(template, given)
        folder, files = self.family.path.parent, self.resources.images
        names = ((self.render(each, given).strip(), each.where) for each in step.images)
        images = tuple(files.named(folder, name, where) for name, where in names if name)
        return SeatPrompt(seat, template, text, images)

    def _check(self) -> None:
        """Refuse too many turns or images, and a conversation without the model under study."""
        path = self.family.path
        if len(self.turns) > MAX_TURNS:
            cause = f"a conversation may have {MAX_TURNS:,} turns, and this one could have more"
            raise InputError(cause, where=path, fix="Lower `repeat`.")
        prompts = [prompt for turn in self.turns for prompt in turn.prompts]
        if all(prompt.seat.played_by != SUBJECT for prompt in prompts):
            fix = f'Leave out one seat\'s `played_by`, or have it give "{SUBJECT}".'
            where = place(path, "players")
            raise InputError("the model under study is asked nothing", where=where, fix=fix)
        for seat in self.seats.values():
            shown = [prompt.images for prompt in prompts if prompt.seat is seat]
            for images in [sum(shown, ())] if seat.history else shown:
                size = sum(self.resources.images.sizes[image.sha256] for image in images)
                if len(images) > MAX_IMAGES or size > MAX_BYTES_IN_ALL:
                    raise InputError(
                        f"one request would carry {len(images):,} images of {size / MB:,.1f} MB, "
                        f"and the limits are {MAX_IMAGES} and {MAX_BYTES_IN_ALL // MB} MB",
                        where=place(path, "images"),
                        fix="Show fewer or smaller ones. Each turn repeats those before it.",
                    )
