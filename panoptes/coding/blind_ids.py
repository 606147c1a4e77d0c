"""Ids such as `R-7K3M-Q9XD`: random, never taken for a number, and ending in a check character."""

import re
from secrets import randbelow

# No 0, O, 1, I or L. Its length is prime, so the check catches any one slip and any swap of two.
_ALPHABET = "23456789ABCDEFGHJKMNPQRSTUVWXYZ"
_RANDOM = 7
_FORM = re.compile(f"R([{_ALPHABET}]{{4}})([{_ALPHABET}]{{4}})")
_NOISE = re.compile(r"[\W_]")


def new_blind_id(taken: set[str]) -> str:
    """An id that is not in `taken`, to which it is added."""
    base = len(_ALPHABET)
    while True:
        number = randbelow(base**_RANDOM)
        body = "".join(_ALPHABET[number // base**place % base] for place in range(_RANDOM))
        blind_id = f"R-{body[:4]}-{body[4:]}{_check(body)}"
        if blind_id not in taken:
            taken.add(blind_id)
            return blind_id


def read_blind_id(cell: str) -> str | None:
    """The id in a cell, whatever its case and dashes, or None if it is mistyped."""
    found = _FORM.fullmatch(_NOISE.sub("", cell).upper())
    if not found or _check(found[1] + found[2][:-1]) != found[2][-1]:
        return None
    return f"R-{found[1]}-{found[2]}"


def _check(body: str) -> str:
    total = sum(weight * _ALPHABET.index(char) for weight, char in enumerate(body, start=1))
    return _ALPHABET[total % len(_ALPHABET)]
