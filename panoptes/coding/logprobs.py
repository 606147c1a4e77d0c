"""The chance of one option among others, from the log-probabilities that came with an answer."""

import re
from collections.abc import Mapping, Sequence
from math import exp

import msgspec
from msgspec import Struct

from panoptes.core.answers import read_answer
from panoptes.core.codebook import Code
from panoptes.core.errors import InputError
from panoptes.core.records import ResponseRecord
from panoptes.core.specs import Rule
from panoptes.core.text import choose_from
from panoptes.core.vignettes import Option

# A chance that the returned tokens leave less certain than this is not read.
MAX_DOUBT = 0.01
# Where the options hold no more of the chance than this, the first word is a preamble or a refusal.
MIN_SHARE = 0.5

# A token's first word. Some servers write a leading space as Ġ, and a newline as Ċ.
_WORD = re.compile(r"-?\d+(?:\.\d+)?|[^\W_ĠĊ]+")
_WORDS_OF_THEIR_OWN = ("a", "i")


class _Token(Struct):
    token: str
    logprob: float | None = None  # None stands for minus infinity, which JSON cannot hold
    top_logprobs: "list[_Token] | None" = None


def check_rule(rule: Rule, code: Code, names: Sequence[str], where: str) -> None:
    """`names` are those of the options of the rule's `order`."""
    among = rule.among or names
    words = [_word(option) for option in among]
    if rule.logprob is None:
        cause, fix = "`among` goes with `logprob`", 'Add logprob = "OPTION".'
    elif rule.pattern or rule.field or rule.map:
        cause, fix = "`logprob` reads no text", "Leave out `pattern`, `field` and `map`."
    elif code.kind != "number" or (code.min or 0) > 0 or (code.max is not None and code.max < 1):
        cause = f"{code.name} cannot hold a chance"
        fix = "In the codebook, give it number = true, min = 0 and max = 1."
    elif len(among) < 2:
        cause, fix = "a chance is of one option among others", 'Add among = ["Yes", "No"].'
    elif unknown := [one for one in among if rule.order and one not in names]:
        cause, fix = f'{rule.order} has no option "{unknown[0]}"', choose_from(unknown[0], names)
    elif rule.logprob not in among:
        cause, fix = f'"{rule.logprob}" is not among the options', choose_from(rule.logprob, among)
    elif not rule.order and ("" in words or len(set(words)) < len(words)):
        cause = "the options must differ in their first word, since only that is read"
        fix = "Show them under letters, with an `order`."
    else:
        return
    raise InputError(cause, where=where, fix=fix)


def read_chance(
    rule: Rule, record: ResponseRecord, shown: Sequence[Option], min_share: float = MIN_SHARE
) -> float | None:
    """Return the chance of the rule's option, if the answer's first word settles it.

    The options must hold more than `min_share` of that word's chance, and leave no more doubt
    than `MAX_DOUBT`. Under an order, an option counts by the label under which it was `shown`.
    """
    options = {one.name: one.label or one.text for one in shown}
    words = {name: _word(options.get(name, name)) for name in rule.among or options}
    if rule.logprob not in words or (rule.order and not words.keys() <= options.keys()):
        return None
    if not (tokens := _first_word(record)):
        return None
    chances, unsure = _by_option(tokens, words)
    # An option that was not returned is no likelier than the least likely token that was.
    least = min(chance for _, chance in tokens)
    own = chances.pop(rule.logprob)
    rest = sum(chances.values())
    own_at_most = (own or least) + unsure
    rest_at_most = sum(chance or least for chance in chances.values()) + unsure
    if own + rest <= min_share:
        return None
    low, high = own / (own + rest_at_most), own_at_most / (own_at_most + rest)
    return (low + high) / 2 if high - low <= MAX_DOUBT else None


def _by_option(
    tokens: Sequence[tuple[str, float]], words: Mapping[str, str]
) -> tuple[dict[str, float], float]:
    """The chance of each option, and that of the tokens that could begin more than one."""
    chances, unsure = dict.fromkeys(words, 0.0), 0.0
    whole = {word for word, _ in tokens}
    for word, chance in tokens:
        may_go_on = bool(word) and word not in _WORDS_OF_THEIR_OWN
        begun = [name for name, own in words.items() if may_go_on and own.startswith(word)]
        if exact := [name for name, own in words.items() if own == word]:
            # "1" may begin "10", unless this model has a token for all of "10".
            begun = exact + [name for name in begun if words[name] not in whole]
        if len(begun) == 1:
            chances[begun[0]] += chance
        elif begun:
            unsure += chance
    return chances, unsure


def _first_word(record: ResponseRecord) -> list[tuple[str, float]]:
    """The candidates for the answer's first word, past any reasoning and any marks such as `**`."""
    logged = record.extra.get("logprobs")
    try:
        entries = logged.get("content") if isinstance(logged, dict) else logged
        tokens = msgspec.convert(entries or [], list[_Token])
    except msgspec.ValidationError:
        return []
    text, answer = "".join(one.token for one in tokens), read_answer(record).text.strip()
    has_reasoning = bool(record.reasoning) or answer != record.response.strip()
    start = text.rfind(answer) if has_reasoning else 0
    end = 0
    for one in tokens if answer and start >= 0 else ():
        end += len(one.token)
        if end > start and _word(one.token):
            listed = one.top_logprobs or []
            candidates = listed if any(c.token == one.token for c in listed) else [*listed, one]
            return [(_word(candidate.token), _chance(candidate)) for candidate in candidates]
    return []


def _chance(token: _Token) -> float:
    return 0.0 if token.logprob is None else exp(min(token.logprob, 0))


def _word(text: str) -> str:
    return found[0].casefold() if (found := _WORD.search(text)) else ""
