"""A family's conversation, compiled: its steps, players, tools and state.

A step is the family's own template or a follow-up. Each time that it is asked is one turn.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from jinja2 import nodes
from msgspec import Struct

from panoptes.core.calls import Schema
from panoptes.core.errors import InputError
from panoptes.core.specs import FamilySpec, FollowUp, PlayerSpec, Text, ToolSpec
from panoptes.core.text import choose_from
from panoptes.core.vignettes import SUBJECT
from panoptes.generation.templates import FIELDS, check_template, load_schema, load_template
from panoptes.study.templates import Expression, Template
from panoptes.study.toml import Keys, place

DEFAULT_MAX_BYTES = 20_000
ALONE = ""  # the one seat of a family that has no players

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # as the APIs have it
_ROLES = ("user", "assistant")


class Step(Struct, frozen=True, kw_only=True):
    """The compiled form of a family's first prompt or of one follow-up."""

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
        """The first seat's template, which is the only one where there are no players."""
        return next(iter(self.templates.values()))


class Player(Struct, frozen=True):
    """The compiled form of `[players.NAME]`: who takes a seat, and what they are given."""

    played_by: Template
    system: Template | None
    schema: Schema | None
    tools: tuple[str, ...]
    history: bool


class ScriptedTool(Struct, frozen=True):
    """A tool that a model may call. With no `result`, calling it is the model's answer."""

    description: Template
    parameters: Schema
    result: Template | None


class Outline:
    """A family's steps, players, tools and state, compiled and checked."""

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
        """Whether the conversation is one model, asked each template once."""
        spec = self.spec
        has_parts = spec.prelude or spec.players or spec.state or spec.tools
        return not has_parts and all(
            step.repeat == 1 and not (step.images or step.when) for step in self.steps
        )

    def settings(self) -> Iterator[Template]:
        """Yield the templates that depend on the factors alone, such as `played_by`."""
        yield from (player.played_by for player in self.players.values())
        yield from (tool.description for tool in self.tools.values())
        starts = (*self.state.values(), *(step.repeat for step in self.steps))
        yield from (start for start in starts if isinstance(start, Expression))

    def openings(self) -> Iterator[Template]:
        """Yield the templates of what a player is told before its first turn."""
        systems = (self.system, *(player.system for player in self.players.values()))
        yield from dict.fromkeys(filter(None, systems))
        yield from self.prelude

    def images(self) -> Iterator[Template]:
        """Yield the templates that name images."""
        return (image for step in self.steps for image in step.images)

    def prompts(self) -> Iterator[Template]:
        """Yield the templates of each turn's prompts, and of the scripts' replies."""
        yield from dict.fromkeys(each for step in self.steps for each in step.templates.values())
        yield from self.scripts.values()

    def results(self) -> Iterator[Template]:
        """Yield the templates of the tools' results."""
        return (tool.result for tool in self.tools.values() if tool.result)

    def decisions(self) -> Iterator[Template]:
        """Yield the expressions that are worked out between turns: `when` and `update`."""
        yield from (step.when for step in self.steps if step.when)
        yield from (update for step in self.steps for update in step.update.values())

    def templates(self) -> list[Template]:
        """Return every template and expression of the conversation."""
        kinds = self.openings, self.prompts, self.images, self.results, self.decisions
        return [template for kind in (*kinds, self.settings) for template in kind()]

    def _optional(self, text: Text | None, *keys: str) -> Template | None:
        """Return the template under `keys`, or `None` if the spec gives none."""
        return None if text is None else load_template(text, self.path, *keys)

    def _prelude(self) -> Iterator[Template]:
        """Yield the prelude's templates, and refuse lines that do not alternate."""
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
        """Compile one tool, and refuse a name that the APIs would."""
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
        """Compile one player."""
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
        """Compile the first prompt, which is number 0, or a follow-up."""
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
        """Return the template that a step puts to each seat."""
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
        """Refuse any of `names` that is not a `known` tool, player or state."""
        for name in names:
            if name not in known:
                table = "[state]" if kind == "state" else f"[{kind}s.NAME]"
                fix = choose_from(name, known) if known else f"Declare it under {table}."
                where = place(self.path, *keys)
                raise InputError(f'there is no {kind} "{name}"', where=where, fix=fix)

    def _check(self) -> None:
        """Refuse names that no template can spell, and parts that could never be used."""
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


_LISTS = ("answers", "own", "others")
# What is not known until a model has answered.
UNSCRIPTED = frozenset((*_LISTS, "players", "state", "arguments"))
NAMES = UNSCRIPTED | {"round", "player"}

Fields = Mapping[str, Sequence[str]]


class TemplateNames:
    """Which of the conversation's names each template needs, itself or through a wording.

    `defined` has the family's own names, with their fields. They win, so that a study with a factor
    called `round` means what it always did. `uses` has what each wording names, in their order.
    """

    def __init__(self, defined: Fields, uses: Mapping[str, frozenset[str]]) -> None:
        self._defined = defined
        self._needs = {name: frozenset([name]) for name in NAMES - defined.keys()}
        self.late: dict[str, frozenset[str]] = {}  # wordings that are rendered turn by turn
        for name, used in uses.items():
            if needs := self._of(used):
                self._needs[name] = needs
                self.late[name] = used.union(*(self.late.get(each, ()) for each in used))

    def needs(self, template: Template) -> frozenset[str]:
        """Return the conversation variables, such as `answers`, that a template depends on."""
        return self._of(template.names)

    def reacts(self, template: Template | None) -> bool:
        """Return whether a template depends on a model's answer."""
        return bool(template and self.needs(template) & UNSCRIPTED)

    def check(self, outline: Outline, wordings: Iterable[Template]) -> None:
        """Refuse, in any branch, a name that its template will not be given."""
        spec = outline.spec
        between = {"round": (), "answers": ()}
        given: dict[str, Sequence[str]] = {"players": list(spec.players), "state": list(spec.state)}
        given = {name: fields for name, fields in given.items() if fields} | between
        seat: Fields = {"player": ()} if spec.players else {}
        in_turn = {**given, **seat, **(dict.fromkeys(_LISTS, ()) if spec.players else {})}
        for templates, names in (
            (outline.settings(), {}),
            (outline.openings(), seat),
            (outline.images(), {**seat, "round": ()}),
            (outline.decisions(), given),
            ((*outline.prompts(), *wordings), in_turn),
        ):
            for template in templates:
                self._check(template, names)
        for tool in outline.tools.values():
            if tool.result:
                arguments = list(tool.parameters.get("properties", ()))
                self._check(tool.result, {**in_turn, "arguments": arguments})

    def _of(self, names: Iterable[str]) -> frozenset[str]:
        """Return the conversation variables, such as `answers`, that any of `names` depends on."""
        return frozenset().union(*(self._needs.get(name, ()) for name in names))

    def _check(self, template: Template, given: Fields) -> None:
        """Refuse a template that reads a name or a field that is not defined or `given`."""
        for name in template.names & self.late.keys():
            if missing := sorted(self._needs[name] - given.keys()):
                cause = f'the wording of {name} uses "{missing[0]}", which is not known here'
                fix = "Use that factor only in a prompt or a script."
                raise InputError(cause, where=template.where, fix=fix)
        if missing := sorted(self.needs(template) - given.keys() - template.assigned):
            raise InputError(
                f'"{missing[0]}" is not defined here', where=template.where, fix=_WHERE[missing[0]]
            )
        # A misspelt factor is the likelier slip, so the conversation's names are offered last.
        check_template(template, {**self._defined, **given, **self._defined})
        for node in _of_answers(template, set(_LISTS) & self._needs.keys()):
            if node.attr not in FIELDS:
                where, fix = template.at(node.lineno), choose_from(node.attr, FIELDS)
                raise InputError(f'an answer has no "{node.attr}"', where=where, fix=fix)

    def codes(self, template: Template) -> Iterator[tuple[str, str]]:
        """Yield (code name, file and line) for each code that a template reads from an answer."""
        if not self.reacts(template):
            return
        for node in template.tree.find_all(nodes.Getattr):
            if isinstance(node.node, nodes.Getattr) and node.node.attr == "codes":
                yield node.attr, template.at(node.lineno)


_BY_SEAT = "It is for the prompts and scripts of a family with [players.NAME]."
_WHERE = {
    "answers": "Only a prompt, a script, a tool's result, `when` and `update` can read answers.",
    "round": "Only what belongs to one turn has a round.",
    "player": _BY_SEAT,
    "own": f"{_BY_SEAT} Elsewhere, use `answers` or `players.NAME`.",
    "others": f"{_BY_SEAT} Elsewhere, use `answers` or `players.NAME`.",
    "players": "It is for the turns of a family with [players.NAME].",
    "state": "It is for the turns of a family with a [state].",
    "arguments": "It is for a tool's `result`.",
}


def _of_answers(template: Template, lists: Collection[str]) -> Iterator[nodes.Getattr]:
    """Yield each place where a template reads a field of an answer."""

    def is_list(node: nodes.Node | None) -> bool:
        match node:
            case nodes.Name():
                return node.name in lists and node.name not in template.assigned
            case nodes.Getattr(node=nodes.Name(name="players")):
                return "answers" in lists
            case nodes.Getitem(arg=nodes.Slice()):
                return is_list(node.node)
        return False

    for node in template.tree.find_all(nodes.Getattr):
        match node.node:
            case nodes.Getitem(node=within) if is_list(within) and not is_list(node.node):
                yield node
            case nodes.Filter(name="first" | "last", node=within) if is_list(within):
                yield node
    for loop in template.tree.find_all(nodes.For):
        if is_list(loop.iter) and isinstance(loop.target, nodes.Name):
            for node in loop.find_all(nodes.Getattr):
                if isinstance(node.node, nodes.Name) and node.node.name == loop.target.name:
                    yield node
