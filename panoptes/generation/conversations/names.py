"""What a conversation's templates may name, beside the factors, and the check of every branch."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from jinja2 import nodes

from panoptes.core.errors import InputError
from panoptes.core.spelling import choose_from
from panoptes.generation.conversations.outline import Outline
from panoptes.generation.conversations.replies import FIELDS
from panoptes.generation.templates import check_template
from panoptes.study.specs.templates import Template

_LISTS = ("answers", "own", "others")
# What is not known until a model has answered.
UNSCRIPTED = frozenset((*_LISTS, "players", "state", "arguments"))
NAMES = UNSCRIPTED | {"round", "player"}

Fields = Mapping[str, Sequence[str]]


class Names:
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
        return self._of(template.names)

    def reacts(self, template: Template | None) -> bool:
        """Whether it depends on an answer."""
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
        return frozenset().union(*(self._needs.get(name, ()) for name in names))

    def _check(self, template: Template, given: Fields) -> None:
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
        """The codes that it reads, each with its place."""
        for node in template.tree.find_all(nodes.Getattr) if self.reacts(template) else ():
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
    """Each place where the template reads a field of an answer."""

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
