"""The codes on which people disagree."""

from collections import defaultdict
from collections.abc import Sequence

from panoptes.coding.final import final_codes
from panoptes.coding.values import written
from panoptes.core.codebook import Codebook
from panoptes.core.codings import Coding


def open_disputes(codebook: Codebook, codings: Sequence[Coding]) -> dict[str, dict[str, list[str]]]:
    """The values that people gave, by response id and code, wherever nobody has settled them.

    They are sorted, so as not to tell who gave which. A model's codes are never among them.
    """
    people = [coding for coding in codings if coding.kind in ("person", "adjudicator")]
    final = final_codes(codebook, people)
    given: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for coding in people:
        for name, value in coding.codes.items():
            if final[coding.response_id][name].value is None:
                given[coding.response_id][name].add(written(value))
    return {
        response_id: {c.name: sorted(values[c.name]) for c in codebook.codes if c.name in values}
        for response_id, values in given.items()
    }
