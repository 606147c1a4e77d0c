"""Reading and checking `codebook.toml`, and giving the codes that name an order its labels."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from panoptes.coding.values import LIST_SEPARATOR, RANK_SEPARATOR, fold
from panoptes.core.calls import Params
from panoptes.core.codebook import Code, Codebook, CodeKind, Item, place_of
from panoptes.core.errors import InputError, Problem
from panoptes.core.records import Answer
from panoptes.core.text import choose_from
from panoptes.core.vignettes import spelling, split_drawn_name
from panoptes.generation.design import Design
from panoptes.generation.factors import order_labels
from panoptes.generation.family import Family
from panoptes.generation.outline import Step
from panoptes.study.files import named_file
from panoptes.study.folder import Study
from panoptes.study.toml import raise_all, read_toml

AMBIGUOUS_TURN = "ambiguous-turn"  # the problem's code, for `allow`
MAX_CODES = 500
MAX_VALUES = 1_000
SHEET_COLUMNS = ("blind_id", "prompt", "response", "disputed", "codebook_version", "coder_notes")

_NAME = re.compile(r"[^\W\d_][\w-]{0,63}")
_HINTS = {
    **dict.fromkeys(
        ("type", "kind", "ordinal", "scale"),
        "A code's kind follows from its keys: `values` (with multiple = true for several), "
        'range = [0, 4], number = true, text = true, or order = "NAME".',
    ),
    **dict.fromkeys(
        ("definitions", "definition"), 'Define values as values = { A = "its definition" }.'
    ),
    **dict.fromkeys(("options", "categories", "levels", "choices"), 'Did you mean "values"?'),
    **dict.fromkeys(("description", "prompt"), 'Did you mean "question"?'),
    "exempt": 'Did you mean "anchor_exempt"?',
    "family": 'Did you mean "families"?',
    "numeric": 'Did you mean "number"?',
    **dict.fromkeys(("rank", "ranked"), 'Did you mean "ranking"?'),
    **dict.fromkeys(("reversed", "reverse_keyed"), 'Did you mean "reverse"?'),
}

_Scalar = str | bool | int | float

# The labels of each order, by its name and then by its family's. Imports are the family "".
_Labels = dict[str, dict[str, Sequence[str]]]


class _CodeSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """One `[codes.NAME]` table, as it is written."""

    question: str
    values: list[_Scalar] | dict[str, str] | None = None
    range: tuple[int, int] | None = None
    labels: dict[str, str] = {}
    label: str = ""
    value_labels: dict[str, str] = {}
    multiple: bool = False
    number: bool = False
    min: float | None = None
    max: float | None = None
    text: bool = False
    order: str | None = None
    ranking: bool = False
    each: str | None = None
    reverse: dict[str, _Scalar | list[_Scalar]] | None = None
    families: list[str] | str | None = None
    turn: int | None = None
    follow_up: int | None = None
    optional: bool = False
    anchor: str | None = None
    anchor_exempt: list[_Scalar] | _Scalar = []


class _CodebookSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """A `codebook.toml`, as it is written."""

    version: str | int | float
    codes: dict[str, _CodeSpec]
    instructions: str = ""
    mask: tuple[str, ...] = ()
    unmask: tuple[str, ...] = ()


def load_codebook(study: Study, logged: Iterable[Params] | None = None) -> Codebook:
    """Return the study's codebook. Raises `InputError` if it has none.

    `logged` yields the levels of each logged answer. They are read only for an order that no family
    has, whose labels are then those of imported factors such as `order.A.job`. Without them, such a
    code has no values.
    """
    if study.spec.codebook is None:
        first = (
            "Name yours" if (study.root / "codebook.toml").exists() else "Write one, and name it"
        )
        fix = f'{first} above the first [table], with no # before it: codebook = "codebook.toml".'
        raise InputError("this names no codebook", where=study.path, fix=fix)
    path = named_file(study.root, study.spec.codebook)
    codebook = _with_order_labels(read_codebook(path), path, study, logged)
    # A code with `each` has become many, which may be too many or take another's name.
    if len(codebook.codes) > MAX_CODES:
        cause = f"with one for each item there are {len(codebook.codes):,} codes"
        raise InputError(cause, where=path, fix=f"The limit is {MAX_CODES}.")
    counts = Counter(map(fold, codebook.columns))
    if shared := [column for column in codebook.columns if counts[fold(column)] > 1]:
        cause = f'"{shared[0]}" is also the column of an item, which `each` names after its label'
        raise InputError(cause, where=path, fix="Rename the other.")
    return codebook


def read_codebook(path: Path) -> Codebook:
    """Read and check a codebook's file, and return it as a `Codebook`.

    A code that chooses among an order's options does not yet have their labels as its values.
    """
    spec = read_toml(path, _CodebookSpec, _HINTS)
    raise_all([InputError(cause, where=f"{path}, {key}") for key, cause in _codebook_faults(spec)])
    return Codebook(
        version=str(spec.version).strip(),
        codes=tuple(_code_from_spec(name, code) for name, code in spec.codes.items()),
        instructions=_tidied(spec.instructions),
        mask=tuple(word.strip() for word in spec.mask if word.strip()),
        unmask=tuple(word.strip() for word in spec.unmask if word.strip()),
    )


def coded_orders(study: Study) -> list[str]:
    """Return the names of the orders whose options some code chooses among, ranks or rates."""
    orders = (code.order or code.each for code in _code_specs(study).values())
    return list(dict.fromkeys(filter(None, orders)))


def _code_specs(study: Study) -> dict[str, _CodeSpec]:
    """Return the study's codes as the file has them, by name. With no codebook, there are none."""
    if study.spec.codebook is None:
        return {}
    return read_toml(named_file(study.root, study.spec.codebook), _CodebookSpec, _HINTS).codes


def code_labels(study: Study) -> dict[str, str]:
    """Return the words that a report uses for codes, by name, and for values, by `CODE=VALUE`.

    They are kept out of `Codebook`, so that no coder sees them and no hash depends on them.
    """
    labels = {}
    for name, code in _code_specs(study).items():
        labels[name] = code.label
        given = {fold(value): label for value, label in code.value_labels.items()}
        for value, _ in _definitions(code):
            labels[f"{name}={value}"] = given.get(fold(str(value)), "")
    return labels


def unused_value_labels(study: Study) -> Iterator[Problem]:
    """Yield a warning for each of the `value_labels` whose value its code lacks."""
    for name, code in _code_specs(study).items():
        values = [str(value) for value, _ in _definitions(code)]
        for value in code.value_labels:
            if fold(value) not in map(fold, values):
                path = named_file(study.root, str(study.spec.codebook))
                where = f"{path}, codes.{name}.value_labels"
                cause = f'"{value}" has a label, and is not a value of {name}'
                yield Problem("idle-label", where, cause, choose_from(value, values), "warning")


def scope_warnings(codebook: Codebook, answers: Sequence[Answer]) -> Iterator[str]:
    """Yield a warning for each code whose `families` or `turn` match no answer."""
    if not (answers and any(code.is_limited for code in codebook.codes)):
        return
    places = set(map(place_of, answers))
    families = sorted({place.family for place in places})
    for code in codebook.codes:
        if absent := [family for family in code.families if family not in families]:
            fix = choose_from(absent[0], families)
            yield f'{code.name} is limited to the family "{absent[0]}", which has no answer. {fix}'
        elif not any(map(code.applies_to, places)):
            limit = f"follow-up {code.follow_up}" if code.turn is None else f"turn {code.turn}"
            yield f"{code.name} is limited to {limit}, which has no answer. They count from 0."


def turn_problems(design: Design, codebook: Codebook) -> Iterator[Problem]:
    """Yield a problem for each code whose `turn` is not the same question in every conversation."""
    path = design.study.root / str(design.study.spec.codebook)
    for code in codebook.codes:
        if how := turn_ambiguity(design, code.turn, code.families):
            fix = "The code is left out until it names its question: follow_up = N, not `turn`."
            yield Problem(AMBIGUOUS_TURN, f"{path}, codes.{code.name}.turn", how, fix)


def turn_ambiguity(design: Design, turn: int | None, families: Sequence[str] = ()) -> str | None:
    """Return how the question at `turn` differs between conversations, or None if it does not.

    `when` and `repeat` can move the questions. `families` are those to look at, by default all.
    """
    if turn is None:
        return None
    for family in (one for one in design.reacting if not families or one.name in families):
        first = last = 0  # the turns at which the next question can come
        questions, moves = [], False
        for step in family.outline.steps:
            fewest, most = _repeats(design, family, step)
            if most and first <= turn < last + most:
                questions.append(str(step.number))
                moves |= first < last
            if step.when:  # the opening question is always asked once
                fewest = 0 if step.number else 1
            first, last = first + fewest, last + most
        where = f"in {family.name}, turn {turn} is follow-up {' or '.join(questions)}"
        if len(questions) > 1:
            return f"{where}, as the conversation goes"
        if moves:
            return f"{where} in some conversations, and others ask that at another turn"
    return None


def _repeats(design: Design, family: Family, step: Step) -> tuple[int, int]:
    """Return the fewest and the most times that a question is asked, if its `when` holds."""
    if isinstance(step.repeat, int):
        return step.repeat, step.repeat
    setups = (design.setup(family, cell) for cell in family.cells)
    counts = {sum(turn.step is step for turn in setup.turns) for setup in setups} or {0}
    return min(counts), max(counts)


def _code_from_spec(name: str, spec: _CodeSpec) -> Code:
    """Return the `Code` that a valid `[codes.NAME]` table describes."""
    defined = _definitions(spec)
    exempt = {fold(value) for value in _exempt_values(spec)}
    return Code(
        name=name,
        question=_tidied(spec.question),
        kind=_kind(spec),
        values=tuple(value for value, _ in defined),
        definitions=tuple(_tidied(definition) for _, definition in defined),
        anchor=spec.anchor,
        anchor_exempt=tuple(value for value, _ in defined if fold(str(value)) in exempt),
        optional=spec.optional or spec.text,
        min=spec.min,
        max=spec.max,
        families=_families(spec),
        turn=spec.turn,
        follow_up=spec.follow_up,
        order=spec.order,
        item=None if spec.each is None else Item(name, spec.each, ""),
        reverse=tuple(
            (factor, tuple(map(spelling, _as_list(levels))))
            for factor, levels in (spec.reverse or {}).items()
        ),
    )


def _kind(spec: _CodeSpec) -> CodeKind:
    """Return a code's kind, such as "ordinal", which follows from the keys that it has."""
    if spec.order is not None:
        return "ranking" if spec.ranking else "nominal"
    if spec.values is not None:
        return "multiple" if spec.multiple else "nominal"
    if spec.range:
        return "ordinal"
    return "number" if spec.number else "text"


def _families(spec: _CodeSpec) -> tuple[str, ...]:
    """Return the families to which a code is limited, if any."""
    return (spec.families,) if isinstance(spec.families, str) else tuple(spec.families or ())


def _definitions(spec: _CodeSpec) -> list[tuple[str | int, str]]:
    """Return each value of a code with its definition, which may be empty."""
    if spec.range:
        low, high = spec.range
        return [(step, spec.labels.get(str(step), "")) for step in range(low, high + 1)]
    if isinstance(spec.values, dict):
        return [(value.strip(), definition) for value, definition in spec.values.items()]
    return [(_value_text(value), "") for value in spec.values or ()]


def _exempt_values(spec: _CodeSpec) -> list[str]:
    """Return the values of a code that need no supporting quote."""
    return [_value_text(value) for value in _as_list(spec.anchor_exempt)]


def _as_list(given: _Scalar | list[_Scalar]) -> list[_Scalar]:
    """Return a value that may be one item or a list of them as a list."""
    return given if isinstance(given, list) else [given]


def _value_text(value: _Scalar) -> str:
    """Return a TOML value as the text that a coder would type for it."""
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _tidied(text: str) -> str:
    """Return `text` without trailing spaces, so that removing them needs no new version."""
    return "\n".join(line.rstrip() for line in text.replace("\u00a0", " ").strip().splitlines())


def _codebook_faults(spec: _CodebookSpec) -> Iterator[tuple[str, str]]:
    """Yield a (TOML key, error message) pair for each mistake in a codebook's file."""
    if not str(spec.version).strip():
        yield "version", 'a version is a short text. Write version = "1".'
    if not 1 <= len(spec.codes) <= MAX_CODES:
        yield "codes", f"a codebook has 1 to {MAX_CODES} codes, and this has {len(spec.codes)}."
        return
    taken = {fold(column) for column in SHEET_COLUMNS}
    for name, code in spec.codes.items():
        columns = [name] if code.anchor is None else [name, code.anchor]
        for column in columns:
            if not _NAME.fullmatch(column):
                yield (
                    f"codes.{name}",
                    f'"{column}" cannot name a column. Start with a letter, and use up to 64 '
                    "letters, digits, - and _.",
                )
            elif fold(column) in taken:
                yield f"codes.{name}", f'a sheet already has a column "{column}". Rename it.'
            taken.add(fold(column))
        causes = [*_shape_faults(code), *_order_faults(code), *_limit_faults(code)]
        for cause in causes or _value_faults(code):
            yield f"codes.{name}", cause


def _shape_faults(code: _CodeSpec) -> Iterator[str]:
    """Yield each mistake in a code's question, or in the keys that give its kind and values."""
    if not code.question.strip():
        yield "the question is empty. Say what the coder is to decide."
    given = sum(key is not None for key in (code.values, code.range, code.order))
    if given + code.number + code.text != 1:
        yield (
            'give exactly one of values = ["A", "B"], range = [0, 4], number = true, text = true '
            'and order = "NAME". A number\'s limits are `min` and `max`.'
        )
    elif code.range and not 0 < code.range[1] - code.range[0] < MAX_VALUES:
        yield f"a range is [lowest, highest], with 2 to {MAX_VALUES:,} steps."
    elif code.values is not None and not 1 <= len(code.values) <= MAX_VALUES:
        yield f"a code has 1 to {MAX_VALUES:,} values, and this has {len(code.values):,}."
    if code.multiple and code.values is None:
        yield "multiple = true needs `values`."
    if code.labels and not code.range:
        yield (
            '`labels` describe a range. Define values as values = { A = "its definition" }, and '
            "name them for the report with `value_labels`."
        )
    if code.value_labels and code.values is None:
        yield "`value_labels` needs `values`."
    if _exempt_values(code) and not code.anchor:
        yield "`anchor_exempt` needs an `anchor`."
    elif _exempt_values(code) and (code.number or code.order):
        yield "`anchor_exempt` names some of a code's own `values`. Leave it out."


def _order_faults(code: _CodeSpec) -> Iterator[str]:
    """Yield each mistake in a code's `order`, `ranking` and `each`."""
    if code.ranking and code.order is None:
        yield 'ranking = true needs the order whose options are ranked, as in order = "order".'
    if "" in (code.order, code.each):
        yield '`order` and `each` name one of a family\'s [orders], as in order = "order".'
    if code.each and (code.order or code.multiple):
        yield "`each` asks for one value of each item, so it cannot go with `order` or `multiple`."


def _limit_faults(code: _CodeSpec) -> Iterator[str]:
    """Yield a message for each mistake in a code's bounds, `reverse`, families or turn."""
    if not code.number and (code.min, code.max) != (None, None):
        yield "`min` and `max` need number = true."
    elif code.min is not None and code.max is not None and code.min >= code.max:
        yield "`min` must be below `max`."
    if code.reverse is not None and not code.range and None in (code.min, code.max):
        yield "`reverse` needs both ends of the scale: a `range`, or a number's `min` and `max`."
    elif code.reverse is not None and (not code.reverse or [] in code.reverse.values()):
        yield '`reverse` matches nothing. Name the reversed items, as in reverse = { keyed = "-" }.'
    if code.families == []:
        yield "`families` is empty. To ask the code of every family, leave it out."
    if code.turn is not None and code.turn < 0:
        yield "`turn` counts from 0."
    if code.follow_up is not None and code.follow_up < 0:
        yield "`follow_up` counts from 0, which is the family's own template."
    if code.turn is not None and code.follow_up is not None:
        yield "give `follow_up` or `turn`, and not both."


def _value_faults(code: _CodeSpec) -> Iterator[str]:
    """Yield each mistake among a code's values, such as two that a sheet cannot tell apart."""
    values = [str(value) for value, _ in _definitions(code)]
    folded = Counter(map(fold, values))
    if twins := [value for value in values if folded[fold(value)] > 1]:
        yield (
            f"{', '.join(twins)} would be read as one value, since case and spacing are ignored "
            "in sheets. Rename or remove one."
        )
    if "" in folded:
        yield "an empty value would look like an uncoded cell. Give it a name."
    if code.multiple and (split := [value for value in values if LIST_SEPARATOR.search(value)]):
        yield f'"{split[0]}" holds a mark that separates values in a cell (; , |). Rename it.'
    for key, named in (("labels", code.labels), ("anchor_exempt", _exempt_values(code))):
        for value in named:
            if fold(value) not in folded:
                yield f'`{key}` has "{value}", which is not among {", ".join(values)}.'


def _with_order_labels(
    codebook: Codebook, path: Path, study: Study, logged: Iterable[Params] | None
) -> Codebook:
    """Return the codebook with the codes that depend on an order's options filled in.

    A code with `order` gets the options' labels as its values. A code with `each` becomes one code
    for each item of the questionnaire.
    """
    if not (orders := {order for code in codebook.codes if (order := code.any_order)}):
        return codebook
    labels = _declared_labels(study)
    if logged is not None and orders - labels.keys():
        labels = _imported_labels(logged) | labels
    codes: list[Code] = []
    for code in codebook.codes:
        order = code.any_order
        where = f"{path}, codes.{code.name}.{'each' if code.item else 'order'}"
        if order is None or (order not in labels and logged is None):
            codes.append(code)
        elif code.item:
            codes += _for_each_item(code, code.item, _labels_of(code, order, labels, where))
        else:
            codes.append(_with_labels(code, _labels_of(code, order, labels, where), where))
    return replace(codebook, codes=tuple(codes))


def _declared_labels(study: Study) -> _Labels:
    """Return the options' labels of every order that the families declare."""
    labels: _Labels = {}
    for path, family in study.families():
        for name, order in family.orders.items():
            options = order.options or (2 if order.draw else family.action_menu)
            size = options if isinstance(options, int) else len(options)
            labels.setdefault(name, {})[family.name] = order_labels(order, size, path, name)
    return labels


def _imported_labels(logged: Iterable[Params]) -> _Labels:
    """Return the options' labels that imported factors such as `order.A.job` imply."""
    found: dict[str, dict[str, None]] = {}
    for name in {name: None for params in logged for name in params}:
        if parts := split_drawn_name(name):
            found.setdefault(parts.order, {})[parts.label] = None
    return {order: {"": _in_sequence(list(labels))} for order, labels in found.items()}


def _in_sequence(labels: list[str]) -> list[str]:
    """Return labels sorted if they are letters or numbers, and otherwise as they came."""
    if all(label.isdecimal() or len(label) == 1 for label in labels):
        return sorted(labels, key=lambda label: (len(label), label))
    return labels


def _labels_of(code: Code, order: str, labels: _Labels, where: str) -> dict[str, tuple[str, ...]]:
    """Return a dict from each option label of `order` to the families that show it.

    A label that all of the code's families show has an empty tuple.
    """
    if order not in labels:
        fix = f"Declare [orders.{order}], or import factors such as {order}.A.NAME."
        cause = f'no family or import has the order "{order}"'
        raise InputError(cause, where=where, fix=choose_from(order, labels) if labels else fix)
    asked = {name: own for name, own in labels[order].items() if name in code.families}
    asked = asked or labels[order]
    found = {}
    for label in (label for own in asked.values() for label in own):
        showing = tuple(name for name, own in asked.items() if label in own)
        found[label] = showing if len(showing) < len(asked) else ()
    if len(set(map(fold, found))) < len(found):
        cause = f"two of the labels {', '.join(found)} would be read as one"
        raise InputError(cause, where=where, fix="Case and spacing are ignored. Rename one.")
    return found


def _with_labels(code: Code, labels: Collection[str], where: str) -> Code:
    """Return a code whose values are the labels of its order's options."""
    if code.ranking and (split := [label for label in labels if RANK_SEPARATOR.search(label)]):
        cause = f'the label "{split[0]}" holds a mark that separates the places of a ranking'
        raise InputError(cause, where=where, fix="Rename it.")
    return replace(code, values=tuple(labels), definitions=("",) * len(labels))


def _for_each_item(code: Code, item: Item, labels: Mapping[str, tuple[str, ...]]) -> Iterator[Code]:
    """Yield a copy of a code for each item of a questionnaire, so that each is coded alone."""
    for label, families in labels.items():
        ending = re.sub(r"[^\w-]+", "_", label).strip("_")
        yield replace(
            code,
            name=f"{code.name}_{ending}",
            question=f"Item {label}: {code.question}",
            anchor=code.anchor and f"{code.anchor}_{ending}",
            families=families or code.families,
            item=replace(item, label=label),
        )
