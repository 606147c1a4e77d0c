"""The prompt cache, which is kept and billed by Anthropic's rules."""

from time import monotonic

from panoptes.simulator.exchange import Prompt, tokens_in
from panoptes.simulator.settings import Settings

_LOOK_BACK = 20  # blocks before a mark, among which an entry is also found


class PromptCache:
    """Entries by prefix. One can be read once its writer's reply has begun, until it expires."""

    def __init__(self) -> None:
        self._used_at: dict[int, float] = {}

    def look_up(self, question: Prompt, settings: Settings) -> tuple[int, int]:
        """Return the tokens that the question would read, and those that it would write."""
        if not (prefixes := _prefixes(question, settings)):
            return 0, 0
        oldest = monotonic() - settings.cache_seconds
        kept = (size for key, size, _ in prefixes if self._used_at.get(key, oldest) > oldest)
        read = max(kept, default=0)
        return read, prefixes[-1][1] - read if question.writes_cache else 0

    def keep(self, question: Prompt, settings: Settings) -> None:
        """Store the question's marked prefixes, and renew any other that it read."""
        now = monotonic()
        for key, _, is_marked in _prefixes(question, settings):
            if is_marked or now - self._used_at.get(key, -1e12) < settings.cache_seconds:
                self._used_at[key] = now


def _prefixes(question: Prompt, settings: Settings) -> list[tuple[int, int, bool]]:
    """Return each prefix that a mark reaches: its key, its tokens, and whether it is marked."""
    marks = [place for place, block in enumerate(question.blocks) if block.is_marked]
    if not marks:
        return []
    prefixes, chars, key = [], 0, hash((question.model, repr(question.schema), *question.tools))
    for place, block in enumerate(question.blocks):
        chars, key = chars + len(block.text), hash((key, block.text))
        is_reached = any(0 <= mark - place < _LOOK_BACK for mark in marks)
        if is_reached and tokens_in(chars) >= settings.cache_min_tokens:
            prefixes.append((key, tokens_in(chars), block.is_marked))
    return prefixes
