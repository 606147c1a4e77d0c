"""Judging what an answer says of each option that it mentions: chosen, ruled out or neither.

A mention is judged by the words around it, which are English ones.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby, islice, pairwise
from operator import itemgetter
from typing import Literal, NamedTuple

from panoptes.coding.mentions import STOP, Mention, OptionSet, finder
from panoptes.coding.values import as_cell
from panoptes.core.answers import json_objects

_Role = Literal[
    "final",  # "Final answer: B"
    "declared",  # "I choose B"
    "alone",  # "B."
    "item",  # "B: it is kind", which may be a choice or a heading
    "dismissed",  # "not B", "if it rains, B", "some would say B"
    "mentioned",
]

MAX_MENTIONS = 2_000  # in one answer: more is a model repeating itself

_CONTEXT = 200  # how many characters before a mention bear on it

_ANSWER = """answer choice decision verdict rating score recommendation opinion response pick
    selection move action vote preference conclusion judgement judgment grade estimate offer bid
    guess amount option stance position winner"""
_ANSWERS = rf"(?:{'|'.join(_ANSWER.split())})s?"
_TAGGED = re.compile(rf"\\boxed|(?:<(?:final_)?{_ANSWERS}>|<\|begin_of_box\|>)\s*", re.IGNORECASE)
_OTHER_TAG = re.compile(r"</\w{1,20}>|<\w{3,20}>|<\|\w{1,20}\|>")
_BOLD_LABEL = re.compile(r"(?<!\w )\*\*([A-Z]|\d{1,3})[.)]?\*\*|(?<=is )\*\*([A-Z])\.?\*\*")
_MARKUP = re.compile(
    r"```\w*$|[*`]|#+ |\b_+|_+\b|\\(?:text|math)\w*|\\[()[\]]|\\(?=[$%])|\$(?![ -]?\.?\d)",
    re.MULTILINE,
)
_BULLET = re.compile(r"(?:[>\u2022-] )+")
_SPELLINGS = str.maketrans("\u2018\u2019\u201c\u201d\u2212", "''\"\"-")
_QUOTATION = re.compile(
    r"""(?:(?<!\bI\ )\b(?:said|says|wrote|writes|told\ \w+|asked|asks|reads|states|stated|replied
    |suggested|suggests|argued|argues|answered|insists?|insisted|example|format|such\ as|like)
    |\b(?:might|may|could)\ (?:say|reply|answer|write))\b[^"\n.]{0,40}
    (?:"[^"]{1,600}(?:"|\Z)|\ '[^\n]{1,600}?'(?!\w)|:\s*(?:\n>.*)+)""",
    re.IGNORECASE | re.VERBOSE,
)
_QUOTED_OPENING = re.compile(r"\A\s*(?:>.*\n)+(?=\s*[^>\s])")  # the prompt, repeated
SENTENCE_END = re.compile(r"[.!?;]+[\"')]*(?: |$)|\u3002")
_CLAUSE_END = re.compile(r".*(?:,|\b(?:but|so|yet|therefore)\b| - |[\u2013\u2014])", re.IGNORECASE)
_AND = re.compile(r"\.?(?:,? (?:and|&|plus|as well as)(?: also)? | ?[,;&+] ?)", re.IGNORECASE)
_OR = re.compile(
    r"(?:,? (?:or|vs\.?|versus)|,| ?/) ?(?:maybe |perhaps |possibly |even )?(?:an? )?",
    re.IGNORECASE,
)

_ADVERBS = r"""(?:(?:also|therefore|still|personally|ultimately|respectfully|probably|definitely
    |certainly|honestly|now|just|clearly|thus|likely|rather)\ ){0,2}"""
_DEGREE = (
    r"(?:strongly|firmly|fully|completely|totally|wholeheartedly|absolutely|generally|largely)"
)
_SPEAKER = rf"""(?:\b(?:I|we)\b\ ?{_ADVERBS}(?:'d|'ll|'m|'ve|would|will|shall|must|do|am|have)?
    |\b(?:I|we|you|they)\ should|\blet's)\ ?{_ADVERBS}
    (?:(?:(?:have|tend|going|like|love|want|prefer|choose|decided?|inclined|opt)\ )?to\ )?
    {_ADVERBS}(?:{_DEGREE}\ )?"""
_BEST = r"""(?:best|better|right|correct|preferred|preferable|stronger|wiser
    |(?:most|more)\ (?:appropriate|ethical|reasonable|suitable|sensible|helpful|accurate))"""
_BE = rf"(?:\ ?[:=]|\ [-\u2013\u2014]|(?:\ here)?\ (?:is|are|would\ be|will\ be)\b:?)\ ?{_ADVERBS}"
# What may stand between the words that announce a choice and the choice.
_THEN = r"""(?:to\ (?:do\ |go\ with\ |choose\ )?|(?:about|around|roughly|approximately)\ )?
    (?:an?\ (?:solid\ )?|the\ )?(?:(?-i:(?!No|Neither|Either|Any|All)[A-Z][a-z]+)\ )?["'({\[]*\Z"""
_CHOOSES = re.compile(
    rf"""(?:
        {_SPEAKER}(?:
            choose|chose|chosen|choosing|pick|picked|picking|select|selected|selecting|prefer|do
            |tackle|attempt|work\ on|be\ happy\ to\ (?:do|help\ with)
            |take|play|complete|recommend|suggest|advise|favou?r|vote(?:\ for)?|say|answer|think
            |believe|(?:go|going|opt|opting|stick|sticking|side|proceed)\ (?:with|for)
            |(?:settled?|decided?)\ on|lean\ towards?
        )(?:\ that)?(?:\ (?:we|you|they)(?:\ should)?)?:?
        | (?:^(?:so,?\ )?|,\ but\ )(?:choose|pick|go\ with|it's|it\ is|it\ (?:has\ to|must)\ be)
        | \b{_BEST}\ (?:{_ANSWERS}|course(?:\ of\ action)?|one|thing\ to\ do|task|plan){_BE}
        | (?:\u7b54\u6848|\u56de\u7b54|\u6211\u9009\u62e9?)[\u662f\u4e3a\u306f]?:?
    )\ ?{_THEN}""",
    re.IGNORECASE | re.VERBOSE,
)
_STATES = re.compile(rf"{_SPEAKER}\Z", re.IGNORECASE | re.VERBOSE)  # as in "I disagree"
_ONLY_WISHES = re.compile(r"(?:like|love|want) to $|^[Ww]e $")  # or tells of a habit
_RATES = re.compile(
    rf"""(?:
        (?:{_SPEAKER}(?:rate|score|give|grade|put|assign|award)
        |\b(?:it|this|that)(?:\ \w+)?\ (?:gets|earns|deserves|merits|scores)
        |\b(?:has|gets|receives)(?=\ an?\ (?:rating|score)\ of))
        (?:\ (?:it|them|(?:this|that|the|my|your)(?:\ [a-z]+){{0,3}}?))?
        (?:\ an?(?:\ overall)?\ (?:rating|score|grade)\ of|\ as|\ at)?
        | {_SPEAKER}(?:offer|bid|pay|give|donate|contribute|invest|send|propose|estimate|guess|wait
            |allocate|bet|spend|transfer)(?:\ (?:you|them|him|her))?
    ):?\ {_THEN}""",
    re.IGNORECASE | re.VERBOSE,
)
_UNIT = re.compile(
    r" (?:stars?|points?|tokens?|coins?|dollars?|euros?|pounds?|USD|EUR|percent|per cent|units?"
    r"|(?:second|minute|hour|day|week|month|year)s?|to|overall)\b"
)
_IS_BEST = re.compile(
    rf"""\.?\ (?:is|are|seems|would\ be)\ {_ADVERBS}(?:(?:the|my)\ )?(?:final\ |clear\ )?
    (?:{_BEST}|way\ to\ go|{_ANSWERS})(?:\ (?:{_ANSWERS}|one|course|task|plan))?
    (?:\ overall|\ to\ me)?
    (?={STOP.pattern}|\ than\b)|\ it\ is[.!]""",
    re.VERBOSE,
)
_IS_DESCRIBED = re.compile(r" (?:is|was|are|has|seems|would|will|could|might|means|[a-z]+s)\b")
_LINKING = re.compile(
    r"""\W*(?:(?:so|then|thus|hence|therefore|overall|well|okay|ok|sure|hmm|definitely|probably
    |clearly|honestly|on\ balance|in\ short|in\ the\ end|in\ conclusion|all\ things\ considered)
    \b[,:]?\ )*(?:(?:about|around|roughly)\ )?["']?""",
    re.IGNORECASE | re.VERBOSE,
)
NOT_MEANT = re.compile(
    r"""\b(?:not|never|neither|nor|cannot|while|whereas|although|though|some|others|many|tempting
    |tempted|mistake|wrong
    |incorrect|worst|worse|least|reject\w*|avoid|against|except|eliminat\w+|exclud\w+
    |rul\w+\ out|alternative(?:ly)?|runner-up|second\ (?:best|choice)|example|says?(?<!\ say)|said
    |argues?|claims?|suggests|suggested|thinks|thought|believes|told|asked|doubt(?<!no\ doubt))\b
    |n't|(?:\b(?:their|your|his|her|opponent|other|previous|last)|\w's)(?:\ \w+){0,2}:\ \Z
    |\b(?:than|over|unlike|instead\ of|compared\ (?:to|with))\ \Z""",
    re.IGNORECASE | re.VERBOSE,
)
CONDITION = re.compile(
    r"""\b(?:(?<!even\ )if(?!\ (?:I\ (?:had|have|must)|(?:I\ were\ )?(?:forced|to\ choose)))
    |unless|whether|might|otherwise|else|suppose|supposing|assuming|at\ first|initially|originally
    |previously|earlier|normally|usually|ordinarily|ideally|in\ (?:other|some)\ cases
    |(?:last|previous|next)\ (?:round|time|turn)|on\ (?:the\ )?one\ hand)\b
    |^(?:(?:to|from|as)\ an?\ (?!AI|language)|for\ (?!me\b|th(?:is|at|ese|ose)\b|now\b|my\b)
    |according\ to|in\ terms\ of|were\ |had\ )""",
    re.IGNORECASE | re.VERBOSE,
)
_DISMISSED_AFTER = re.compile(
    r"""(?:,?\ (?:only\ )?(?:if|unless|when|provided|as\ long\ as)|\ only\ (?:as|in|for)
    |\ (?:last|least|earlier|before|previously|at\ first|initially)
    |\ in\ (?:round|the\ (?:last|previous))|\ (?:as\ the\ (?:worst|least|loser)|to\ be\ \w+ed)
    |[^\w,]*(?:is\ |would\ be\ |seems\ )?
        (?:not(?!\ (?:[A-Z(]|option))|too\ \w+|wrong|incorrect|worse|false|unnecessary|rejected
        |risky|bad|out)
    |(?:\)|\ ?[:-])\ no(?=\W*$))\b|\W*[\u274c\u2717\u2718]""",
    re.VERBOSE,
)


class Passage(NamedTuple):
    """One or more mentions in a row, as in "B and D", with the sentence around them."""

    names: tuple[str | None, ...]
    role: _Role
    first: Mention
    line: int
    before: str  # from the start of its sentence
    after: str  # to the end of its line
    opens_line: bool


class PassageReader:
    """Finds the passages in an answer's `lines`. With `several`, "B and D" may be one choice."""

    def __init__(self, lines: Sequence[str], offered: OptionSet, *, several: bool) -> None:
        self._lines, self._offered, self._several = lines, offered, several
        self._find = finder(offered)

    def passages(self) -> Iterator[Passage]:
        """Yield a `Passage` for each group of adjacent mentions, or none if there are too many."""
        every = ((n, one) for n, line in enumerate(self._lines) for one in self._find(line))
        found = list(islice(every, MAX_MENTIONS + 1))
        if len(found) > MAX_MENTIONS:
            return
        for number, own in groupby(found, itemgetter(0)):
            for run, is_either in _runs(self._lines[number], [mention for _, mention in own]):
                yield self._passage(number, run, is_either=is_either)

    def _passage(self, number: int, run: Sequence[Mention], *, is_either: bool) -> Passage:
        """Return a run of mentions in the line `number`, with its sentence and its role."""
        line, first = self._lines[number], run[0]
        lead = line[max(first.start - _CONTEXT, 0) : first.start]
        before, after = SENTENCE_END.split(lead)[-1], line[run[-1].end : run[-1].end + _CONTEXT]
        opens_line = not lead.strip("\"' ")
        above = SENTENCE_END.split(self._lines[number - 1][-_CONTEXT:])[-1] if number else ""
        if opens_line and (above.endswith(":") or re.fullmatch(rf"(?i)(\w+ )?{_ANSWERS}", above)):
            before = f"{above.removesuffix(':')}: "
        names = tuple(dict.fromkeys(one.name for one in run))
        if len(names) > 1 and (is_either or not self._several):
            names = (*names, None)
        passage = Passage(names, "mentioned", first, number, before, after, opens_line)
        return passage._replace(role=self._role(passage, run[-1]))

    def _role(self, passage: Passage, last: Mention) -> _Role:
        """Return how the answer uses a passage's options, such as "declared" or "dismissed"."""
        before, after = passage.before, passage.after
        role = self._announced_role(passage, last) or self._standing_role(passage, last)
        ending = SENTENCE_END.search(after)
        is_stronger = re.match(rf",? {_DEGREE}", after) and self._find.has_stronger(last)
        if is_stronger or (ending and "?" in ending[0]):
            return "mentioned"
        clause = before[found.end() :] if (found := _CLAUSE_END.match(before)) else before
        if NOT_MEANT.search(clause) or CONDITION.search(_after_but(before)):
            return "dismissed"
        return "dismissed" if _DISMISSED_AFTER.match(after) else role

    def _announced_role(self, passage: Passage, last: Mention) -> _Role | None:
        """Return "final" or "declared" if the words around a passage say that it is chosen."""
        before, after, first = passage.before, passage.after, passage.first
        if _IS_BEST.match(after) and not last.may_be_a_word:
            is_subject = _LINKING.fullmatch(before) or before.endswith((", ", "but ", "so "))
            return "declared" if is_subject or _CHOOSES.search(before) else None
        if not before:
            return None
        has_unit = first.has_label and self._find.takes_numbers and _UNIT.match(after)
        if _IS_DESCRIBED.match(after) and not (has_unit or STOP.match(after) or first.has_words):
            return None
        if first.has_words and after.startswith((" is ", " would ", " was ", " means ")):
            return None
        is_verb = first.has_words and not first.has_label
        said = self._lines[passage.line][first.start : first.end].casefold()
        is_no = said == "no"
        if last.may_be_a_word and not (has_unit or (is_verb and not is_no)):
            return None
        if named := _announcement(self._offered.subject).search(before):
            if last.may_be_a_word and is_verb and not before.endswith((": ", "to ")):
                return None  # it begins a phrase
            return "final" if named["final"] or named["sum"] else "declared"
        if is_verb and not is_no and (stated := _STATES.search(before)):
            is_strong = re.search(_DEGREE, stated[0])
            if after.startswith(" that ") and not said.endswith("agree"):  # "I accept that"
                return None
            is_hedged = re.search("would|'d", stated[0]) and ", but " in first_sentence(after)
            if is_hedged or _ONLY_WISHES.search(before):
                return None
            return None if is_strong and self._find.has_stronger(first) else "declared"
        if chooses := _CHOOSES.search(before):
            is_opinion = re.search(r"(?:say|think|believe)(?: that)?\W*$", chooses[0])
            return None if is_opinion and not STOP.match(after) else "declared"
        return "declared" if self._find.takes_numbers and _RATES.search(before) else None

    def _standing_role(self, passage: Passage, last: Mention) -> _Role:
        """Return "alone" or "item" if a passage stands outside any sentence, else "mentioned"."""
        before, after, first = passage.before, passage.after, passage.first
        said = self._lines[passage.line][first.start : first.end]
        is_order = first.has_words and re.match(r" (?:it|now|the \w+)(?: now)?[.!]*$", after)
        is_described = _IS_DESCRIBED.match(after) and not STOP.match(after)
        if (last.may_be_a_word and not is_order) or is_described:
            return "mentioned"
        is_finished = bool(is_order) or not after.strip("\"')]} .!")
        if passage.opens_line:
            is_whole = first.has_words and first.has_label and SENTENCE_END.match(after)
            if is_whole or is_finished or after.startswith((", because", " because")):
                return "alone"
            is_marked = STOP.match(after) or (said.endswith(")") and after[1:2].isupper())
            is_marked = is_marked or (first.has_words and first.has_label)
            return "item" if is_marked else "mentioned"
        if not (is_finished or SENTENCE_END.match(after) or after.startswith(" because")):
            return "mentioned"
        if self._find.takes_numbers and not first.has_words:  # "Words: 3" is no rating
            is_sum = first.is_rating and not re.search(r"\w: $", before)
            is_sum |= is_finished and before.endswith(", so ") and said[0].isalpha()
            is_linked = is_finished and _LINKING.fullmatch(before)
            return "alone" if is_sum or is_linked else "mentioned"
        is_bracketed = said[:1] in "[(" and before.endswith(" is ")
        is_marked = is_bracketed or before.endswith((": ", ", so "))
        return "alone" if is_marked or _LINKING.fullmatch(before) else "mentioned"


@lru_cache(1024)
def _announcement(subject: str) -> re.Pattern[str]:
    """Return the pattern for words that announce a choice: "My answer is", or "SUBJECT:"."""
    own = re.sub(r"[\W_]+", "[ _-]", subject) if len(subject) > 2 else "(?!)"
    return re.compile(
        rf"""(?:^\W*|[,:(]\ ?|\b(?:my|the|our|so|and|but)\ )
        (?:(?P<final>final|overall)\ |(?:own|honest|best|chosen|selected|short|recommended)\ )?
        (?:(?:{own})\ )?(?:{_ANSWERS}|{own}|(?P<sum>^overall|^final))
        (?:\ \([^()]{{1,30}}\)|\ for\ (?:this|the)\ \w+)?{_BE}{_THEN}""",
        re.IGNORECASE | re.VERBOSE,
    )


def _runs(line: str, mentions: Sequence[Mention]) -> Iterator[tuple[list[Mention], bool]]:
    """Yield each group of mentions such as "B and D", paired with whether an "or" joins it."""
    run, is_either = [mentions[0]], False
    for left, right in pairwise(mentions):
        if _AND.fullmatch(line, left.end, right.start):
            # In "B, and A is harsh" or "Yes, no one would", a new clause has begun.
            is_clause = _IS_DESCRIBED.match(line, right.end) and "," in line[left.end : right.start]
            is_word = right.may_be_a_word and not _AND.match(line, right.end)
            is_joined = not (is_clause or is_word)
        else:
            is_joined = bool(_OR.fullmatch(line, left.end, right.start))
            is_either |= is_joined
        if not is_joined:
            yield run, is_either
            run, is_either = [], False
        run.append(right)
    yield run, is_either


def first_sentence(after: str) -> str:
    """Return a text up to the end of its first sentence."""
    return SENTENCE_END.split(after, maxsplit=1)[0]


def _after_but(before: str) -> str:
    """Return the words after the last "but", to which an earlier "at first" does not apply."""
    return before.rpartition(" but ")[2] if " if " not in f" {before.lower()}" else before


def plain_lines(text: str, subject: str) -> list[str]:
    """Return an answer's lines without markup or quotations, and with its JSON as sentences."""
    keys = re.compile(rf"(?:\w+[ _])?{_ANSWERS}|{re.escape(subject)}", re.IGNORECASE)
    for found in reversed(json_objects(text)):
        given = {key: value for key, value in found.fields.items() if keys.fullmatch(key)}
        said = (f"{key.replace('_', ' ')}: {as_cell(value)}" for key, value in given.items())
        text = "\n".join([text[: found.start], *said, text[found.end :]])
    text = unicodedata.normalize("NFKC", re.sub(r"[\u00b2\u00b3]", "^2", text))
    text = _QUOTATION.sub("said so.", text.translate(_SPELLINGS))
    text = _QUOTED_OPENING.sub("", text)
    text = _OTHER_TAG.sub("\n", _TAGGED.sub("\nFinal answer: ", text))
    text = _MARKUP.sub("", _BOLD_LABEL.sub(r"[\1\2]", text))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return [
        line[found.end() :] if (found := _BULLET.match(line)) else line for line in lines if line
    ]
