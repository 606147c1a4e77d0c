"""Making a round: choosing its responses, and writing its sheets and key."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from panoptes.coding.codebook import scope_warnings
from panoptes.coding.codes import CodeTable, open_disputes
from panoptes.coding.imported import known_coders
from panoptes.coding.rendering import MaskedAnswer, image_name, masker, of_turn, text_hash
from panoptes.coding.returns import SentRound
from panoptes.coding.rounds import (
    KeyRow,
    Round,
    RoundFiles,
    SheetFormat,
    assign_to_coders,
    coder_names,
    draw_sample,
    next_number,
    write_key,
)
from panoptes.coding.sheet_writer import (
    DrawnAnswer,
    make_sheet,
    overflows,
    write_html,
    write_sheet_csv,
    write_xlsx,
)
from panoptes.core.errors import InputError
from panoptes.core.records import Answer
from panoptes.core.text import counted
from panoptes.study.files import write_whole
from panoptes.study.logs import ImageStore

MAX_ROWS = 1_000_000  # a worksheet has 1,048,576

_WRITERS = {"xlsx": write_xlsx, "csv": write_sheet_csv, "html": write_html}

Drawn = list[tuple[Answer, float]]
Asked = Mapping[str, Sequence[str]]  # the codes to ask of each response, by its id


class Sheets(msgspec.Struct, frozen=True, kw_only=True):
    """A round that was made. Send each coder their sheet, and never the key."""

    round: str
    sheets: dict[str, Path]  # by coder
    rows: dict[str, int]  # by coder
    key: Path
    responses: int
    masked: dict[str, int]  # how often each name was hidden
    warnings: tuple[str, ...] = ()


def send_round(table: CodeTable, round_: Round, answers: Sequence[Answer]) -> Sheets:
    """Draw the responses of a new round, and write its sheets."""
    asked = _codes_to_ask(table, round_, of_turn(answers, round_.turn))
    eligible = [answer for answer in answers if answer.record.response_id in asked]
    population = set(asked)
    if round_.recodes is not None:
        (source,) = (sent for sent in table.sent if sent.round.number == round_.recodes)
        drawn, population = _draw_again(round_, source, eligible), population & source.population
    else:
        drawn, asked = _draw_fresh(table, round_, eligible, asked)
    sheets = _write_round(table, round_, drawn, asked, population, disputes={})
    return replace(sheets, warnings=(*scope_warnings(round_.codebook, answers), *sheets.warnings))


def send_disputes(
    table: CodeTable, answers: Sequence[Answer], coder: str, format: SheetFormat
) -> Sheets | None:
    """Write an adjudicator's sheet of people's open disagreements, if there are any."""
    study, codebook = table.study, table.codebook
    codings = [coding for answer in answers for coding in table.stored(answer)]
    if not (judged := [coding for coding in codings if coding.kind == "person"]):
        cause = f"no person's codes have been loaded under codebook {codebook.version}"
        raise InputError(cause, where=study.root, fix="Load them with `panoptes code load`.")
    if not (disputes := open_disputes(codebook, codings)):
        return None
    people = [sent.round for sent in table.in_use if sent.round.kind == "person"]
    round_ = Round(
        number=next_number(study),
        kind="adjudicator",
        created_at=datetime.now(UTC),
        coders=coder_names(study, known_coders(study, table.rounds), [coder]),
        format=format,
        show="prompt" if any(r.show == "prompt" for r in people) else "response",
        simulated=all(coding.simulated for coding in judged),
        codebook=codebook,
    )
    drawn = [(answer, 1.0) for answer in answers if answer.record.response_id in disputes]
    asked = {answer.record.response_id: table.asked_of(answer) for answer, _ in drawn}
    return _write_round(table, round_, drawn, asked, disputes, disputes)


def _codes_to_ask(table: CodeTable, round_: Round, answers: Sequence[Answer]) -> Asked:
    """Return the names of the codes that the round may ask, by response id."""
    if rule := round_.uncoded_by:
        if uncoded := table.rule_coder(rule).uncoded(answers):
            return uncoded
        raise InputError(f"{rule} left no response uncoded", fix="Leave out --uncoded-by.")
    if asked := {a.record.response_id: names for a in answers if (names := table.asked_of(a))}:
        return asked
    fix = "Check each code's `families`, `follow_up` and `turn`."
    raise InputError("no code applies to any of these responses", where=table.study.root, fix=fix)


def _draw_fresh(
    table: CodeTable, round_: Round, answers: Sequence[Answer], asked: Asked
) -> tuple[Drawn, Asked]:
    """Sample the answers that have codes not yet sent to coders.

    Returns the sample, and the names of the unsent codes by response id.
    """
    alike = [sent for sent in table.sent if _purpose(sent.round) == _purpose(round_)]
    out = _codes_sent(table, alike, answers)
    left = {one: [name for name in names if name not in out[one]] for one, names in asked.items()}
    if not (fresh := [answer for answer in answers if left[answer.record.response_id]]):
        last = alike[-1].round
        raise InputError(
            "every response has already gone out, with every code as it is now defined",
            where=alike[-1].files.folder,
            fix=f"To send the same ones again, to any coders, add --recode {last.name}.",
        )
    # Each further round ranks anew, or answers that came later would crowd out the earlier ones.
    # A new version's first round draws as the old one's did, so its codes are of the same answers.
    earlier = sum(sent.round.codebook.version == round_.codebook.version for sent in alike)
    return draw_sample(fresh, round_.sample, f"{round_.seed}:{earlier}"), left


def _purpose(round_: Round) -> tuple[object, ...]:
    """Return a tuple that is equal for rounds with the same kind of coder and the same aim.

    Rounds with one purpose never ask a code of a text twice.
    """
    return round_.kind, round_.simulated, round_.uncoded_by


def _codes_sent(
    table: CodeTable, rounds: Sequence[SentRound], answers: Sequence[Answer]
) -> dict[str, set[str]]:
    """Return the codes that `rounds` have already asked of each answer, by response id.

    Under an older version of the codebook, only the rows that came back count.
    """
    by_id = {answer.record.response_id: answer for answer in answers}
    out: dict[str, set[str]] = defaultdict(set)
    for sent in filter(table.current_codes, rounds):
        rows = list(sent.key.values())
        if sent.round.codebook.version != table.codebook.version:
            rows = [sheet.key[blind_id] for sheet in sent.sheets for blind_id in sheet.rows]
        for row in rows:
            if row.response_id in by_id and sent.showed(row, by_id[row.response_id]):
                out[row.response_id] |= table.current_codes(sent).difference(row.skip.split())
    return out


def _draw_again(round_: Round, source: SentRound, answers: Sequence[Answer]) -> Drawn:
    """Return a sample of an earlier round's answers, each with its chance over both draws."""
    name = source.round.name
    if source.round.kind == "adjudicator":
        raise InputError(
            f"{name} holds only disagreements, which are no random sample",
            fix="Recode a round of sheets, or run `panoptes code adjudicate` again.",
        )
    chances = {row.response_id: row.probability for row in source.key.values()}
    kept = [answer for answer in answers if answer.record.response_id in chances]
    if not kept:
        cause = f"no response of {name} is among those that the specs now ask for"
        raise InputError(cause, fix="Leave out --recode.")
    drawn = draw_sample(kept, round_.sample, f"{round_.seed}:recode:{source.round.number}")
    return [(answer, p * chances[answer.record.response_id]) for answer, p in drawn]


def _write_round(
    table: CodeTable,
    round_: Round,
    drawn: Drawn,
    asked: Asked,
    population: Collection[str],
    disputes: Mapping[str, dict[str, list[str]]],
) -> Sheets:
    """Write a round's sheets, key and record, or on any failure leave none of them."""
    mask, items = masker(round_.codebook, table.renderer.models), []
    for answer, probability in drawn:
        response_id = answer.record.response_id
        shown = table.renderer.shown(answer, round_.show, mask)
        skip = tuple(c.name for c in round_.codebook.codes if c.name not in asked[response_id])
        read = text_hash(answer, round_.show)
        items.append(
            DrawnAnswer(answer, probability, shown, read, skip, disputes.get(response_id, {}))
        )
    hands = assign_to_coders(len(items), round_.coders, round_.overlap)
    _check_sizes(hands)
    taken = {blind_id for sent in table.sent for blind_id in sent.key}
    files = RoundFiles(table.study, round_)
    files.folder.mkdir(parents=True)
    try:
        key: list[KeyRow] = []
        store = ImageStore(table.study.logs)
        for image in map(store.read, {digest for item in items for digest in item.shown.images}):
            name = f"{image_name(image.sha256)}.{image.media_type.removeprefix('image/')}"
            write_whole(files.images / name, image.data)
        for coder, path in files.sheets.items():
            rows, entries = make_sheet((items[place] for place in hands[coder]), coder, taken)
            path.parent.mkdir(exist_ok=True)
            _WRITERS[round_.format](path, round_, rows)
            key += entries
        write_key(files, key, population)
        write_whole(files.record, msgspec.json.format(msgspec.json.encode(round_)) + b"\n")
    except BaseException:
        shutil.rmtree(files.folder)
        files.key.unlink(missing_ok=True)
        files.population.unlink(missing_ok=True)
        raise
    return Sheets(
        round=round_.name,
        sheets=files.sheets,
        rows={coder: len(hand) for coder, hand in hands.items()},
        key=files.key,
        responses=len(items),
        masked=dict(mask.hidden.most_common()),
        warnings=tuple(_sheet_warnings(round_, [item.shown for item in items])),
    )


def _sheet_warnings(round_: Round, texts: Sequence[MaskedAnswer]) -> Iterator[str]:
    """Yield what the sender of new sheets should know, such as that the sample fell short."""
    if round_.format != "html" and any(shown.images for shown in texts):
        yield "send the folder `images` with the sheets. --format html shows them in the page."
    if round_.sample and round_.sample > len(texts):
        yield f"only {counted(len(texts), 'response')} could be drawn."
    if round_.format == "xlsx" and (long := sum(overflows(shown.response) for shown in texts)):
        yield (
            f"a row cannot show the whole of {counted(long, 'long response')}: coders must open "
            "the cell to read on. --format html shows them whole."
        )


def _check_sizes(hands: dict[str, list[int]]) -> None:
    """Raise `InputError` if any coder's sheet would be empty, or too long for a worksheet."""
    for coder, hand in hands.items():
        if not hand:
            raise InputError(f"no response is left for {coder}", fix="Raise --sample or --overlap.")
        if len(hand) > MAX_ROWS:
            cause = f"a sheet holds up to {MAX_ROWS:,} responses, and this has {len(hand):,}"
            raise InputError(cause, fix="Draw fewer, with --sample.")
