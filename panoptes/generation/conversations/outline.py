"""A family's conversation, compiled: its steps, players, tools and state.

A step is the family's own template or a follow-up. Each time that it is asked is one turn.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from panoptes.core.errors import InputError
from panoptes.core.families import SUBJECT, FamilySpec, FollowUp, PlayerSpec, Text, ToolSpec
from panoptes.core.messages import Schema
from panoptes.core.spelling import choose_from
from panoptes.generation.templates import load_schema, load_template
from panoptes.study.specs.templates import Expression, Template
from panoptes.study.specs.toml import Keys, place

DEFAULT_MAX_BYTES = 20_000
ALONE = ""  # the one seat of a family that has no players

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # as the APIs have it
_ROLES = ("user", "assistant")


class Step(Struct, frozen=True, kw_only=True):
    number: int
    templates: dict[str, Template]  # by seat, in the order of play
    schema: Schema | None
    images: tuple[Template, ...]
    when: Expression | None
    repeat: Expression | int
    simultaneous: bool
    update: dict[str, Expression]
    max_bytes: int

    @property
    def template(self) -> Template:
        return next(iter(self.templates.values()))


class Player(Struct, frozen=True):
    played_by: Template
    system: Template | None
    schema: Schema | None
    tools: tuple[str, ...]
    history: bool


class ScriptedTool(Struct, frozen=True):
    description: Template
    parameters: Schema
    result: Template | None


class Outline:
    def __init__(self, spec: FamilySpec, path: Path) -> None:
        self.spec, self.path = spec, path
        self.system = self._optional(spec.system, "system")
        self.prelude = tuple(self._prelude())
        self.tools = {name: self._tool(name, tool) for name, tool in spec.tools.items()}
        self.scripts = {n: load_template(t, path, "scripts", n) for n, t in spec.scripts.items()}
        players = spec.players or {ALONE: PlayerSpec()}
        self.players = {name: self._player(name, player) for name, player in players.items()}
        self.state = {
            name: Expression(start, place(path, "state", name)) if isinstance(start, str) else start
            for name, start in spec.state.items()
        }
        self.steps = [self._step(number, turn) for number, turn in enumerate(spec.turns)]
        self._check()

    @property
    def is_plain(self) -> bool:
        """Whether it is one model, asked each of some templates once."""
        spec = self.spec
        has_parts = spec.prelude or spec.players or spec.state or spec.tools
        return not has_parts and all(
            step.repeat == 1 and not (step.images or step.when) for step in self.steps
        )

    def settings(self) -> Iterator[Template]:
        """What depends on the factors alone."""
        yield from (player.played_by for player in self.players.values())
        yield from (tool.description for tool in self.tools.values())
        starts = (*self.state.values(), *(step.repeat for step in self.steps))
        yield from (start for start in starts if isinstance(start, Expression))

    def openings(self) -> Iterator[Template]:
        """What a player is told before its first turn."""
        systems = (self.system, *(player.system for player in self.players.values()))
        yield from dict.fromkeys(filter(None, systems))
        yield from self.prelude

    def images(self) -> Iterator[Template]:
        return (image for step in self.steps for image in step.images)

    def prompts(self) -> Iterator[Template]:
        """What a player is asked in a turn, or as a script replies."""
        yield from dict.fromkeys(each for step in self.steps for each in step.templates.values())
        yield from self.scripts.values()

    def results(self) -> Iterator[Template]:
        return (tool.result for tool in self.tools.values() if tool.result)

    def decisions(self) -> Iterator[Template]:
        """What is worked out between turns."""
        yield from (step.when for step in self.steps if step.when)
        yield from (update for step in self.steps for update in step.update.values())

    def templates(self) -> list[Template]:
        kinds = self.openings, self.prompts, self.images, self.results, self.decisions
        return [template for kind in (*kinds, self.settings) for template in kind()]

    def _optional(self, text: Text | None, *keys: str) -> Template | None:
        return None if text is None else load_template(text, self.path, *keys)

    def _prelude(self) -> Iterator[Template]:
        fix = 'Write pairs: prelude = [{ user = "..." }, { assistant = "..." }].'
        for number, line in enumerate(self.spec.prelude):
            role, other = _ROLES[number % 2], _ROLES[1 - number % 2]
            if getattr(line, role) is None or getattr(line, other) is not None:
                where = place(self.path, "prelude", number)
                raise InputError(f"this must be a line of the {role}'s alone", where=where, fix=fix)
            yield load_template(getattr(line, role), self.path, "prelude", number, role)
        if len(self.spec.prelude) % 2:
            cause = "a prelude ends with the assistant's line, since `template` comes next"
            raise InputError(cause, where=place(self.path, "prelude"), fix=fix)

    def _tool(self, name: str, tool: ToolSpec) -> ScriptedTool:
        keys = "tools", name
        if not _TOOL_NAME.fullmatch(name):
            fix = "Use up to 64 letters, digits, _ and -."
            raise InputError("the APIs refuse this name", where=place(self.path, *keys), fix=fix)
        return ScriptedTool(
            load_template(tool.description, self.path, *keys, "description"),
            load_schema(tool.parameters, self.path, *keys, "parameters") or {},
            self._optional(tool.result, *keys, "result"),
        )

    def _player(self, name: str, player: PlayerSpec) -> Player:
        keys = "players", name
        self._require(player.tools or (), self.tools, "tool", *keys, "tools")
        return Player(
            Template(player.played_by, place(self.path, *keys, "played_by")),
            self._optional(player.system, *keys, "system") or self.system,
            load_schema(player.schema, self.path, *keys, "schema"),
            tuple(self.tools) if player.tools is None else player.tools,
            player.history,
        )

    def _step(self, number: int, turn: FollowUp) -> Step:
        keys: Keys = ("follow_ups", number - 1) if number else ()

        def expression(source: str, *more: str) -> Expression:
            return Expression(source, place(self.path, *keys, *more))

        self._require(turn.update, self.state, "state", *keys, "update")
        return Step(
            number=number,
            templates=self._templates(turn, keys),
            schema=load_schema(turn.schema, self.path, *keys, "schema"),
            images=tuple(
                Template(image, place(self.path, *keys, "images", index))
                for index, image in enumerate(turn.images)
            ),
            when=None if turn.when is None else expression(turn.when, "when"),
            repeat=expression(turn.repeat, "repeat")
            if isinstance(turn.repeat, str)
            else turn.repeat,
            simultaneous=turn.simultaneous,
            update={name: expression(text, "update", name) for name, text in turn.update.items()},
            max_bytes=turn.max_bytes or self.spec.max_bytes or DEFAULT_MAX_BYTES,
        )

    def _templates(self, turn: FollowUp, keys: Keys) -> dict[str, Template]:
        where = place(self.path, *keys)
        if turn.template is None and not turn.templates:
            raise InputError('"template" is missing', where=where, fix="Add template = ...")
        if turn.template is None:
            self._require(list(turn.templates), self.spec.players, "player", *keys, "templates")
            return {
                name: load_template(text, self.path, *keys, "templates", name)
                for name, text in turn.templates.items()
            }
        if turn.templates:
            fix = "Keep `template` to ask every player alike, or `templates` to ask each its own."
            raise InputError("this has both `template` and `templates`", where=where, fix=fix)
        template = load_template(turn.template, self.path, *keys, "template")
        return dict.fromkeys(self.players, template)

    def _require(
        self,
        names: Sequence[str] | Mapping[str, str],
        known: Mapping[str, object],
        kind: str,
        *keys: str | int,
    ) -> None:
        for name in names:
            if name not in known:
                table = "[state]" if kind == "state" else f"[{kind}s.NAME]"
                fix = choose_from(name, known) if known else f"Declare it under {table}."
                where = place(self.path, *keys)
                raise InputError(f'there is no {kind} "{name}"', where=where, fix=fix)

    def _check(self) -> None:
        spec = self.spec
        for table, names in (("players", spec.players), ("state", spec.state)):
            for name in (name for name in names if not name.isidentifier()):
                raise InputError(
                    "a template cannot spell this name",
                    where=place(self.path, table, name),
                    fix="Name it with letters, digits and _, starting with a letter.",
                )
        if SUBJECT in spec.scripts:
            where = place(self.path, "scripts", SUBJECT)
            raise InputError("this name means the model under study", where=where, fix="Rename it.")
        if spec.scripts and not spec.players:
            fix = 'Give one a seat: [players.NAME] with played_by = "SCRIPT".'
            raise InputError("nobody plays these", where=place(self.path, "scripts"), fix=fix)
        if spec.when is not None and spec.repeat == 1:
            raise InputError(
                "the first turn is always asked, so this decides nothing",
                where=place(self.path, "when"),
                fix="Add `repeat`, or move it into a [[follow_ups]]. To drop cells, use `exclude`.",
            )
