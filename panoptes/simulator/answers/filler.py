"""Text of a given length, for reasoning and for benchmarks."""

_TEXT = (
    "The facts given leave room for more than one reading. Each option has a cost, and some "
    "costs cannot be taken back. I weigh what is known against what could be learnt in time. "
)


def filler(chars: int, opening: str = "") -> str:
    return (opening + _TEXT * (chars // len(_TEXT) + 1))[:chars]
