"""What conversations draw on in their study: other models, the rule coders, and image files."""

from functools import cached_property
from typing import TYPE_CHECKING

from panoptes.core.codebook import Code, Value
from panoptes.core.errors import InputError
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.spelling import choose_from
from panoptes.generation.conversations.images import ImageFiles
from panoptes.generation.family import Family
from panoptes.study.folder import Study
from panoptes.study.specs.toml import place

if TYPE_CHECKING:
    from panoptes.coding.coders.rules import RuleCoder


class Resources:
    def __init__(self, study: Study) -> None:
        self.study = study
        self.models = study.spec.models | study.spec.partners
        self.images = ImageFiles()

    def check(self, family: Family) -> None:
        """Refuse a code that no rule reads, and a name that could mean two players."""
        ruled = list(dict.fromkeys(n for c in self.study.spec.coders.values() for n in c.rules))
        for name, where in (read for t in family.templates for read in family.names.codes(t)):
            if name not in ruled:
                fix = f"Add rules.{name} to a [coders.NAME] in study.toml."
                cause = f'no rule coder reads the code "{name}"'
                raise InputError(cause, where=where, fix=choose_from(name, ruled) if ruled else fix)
        if any(map(family.names.reacts, family.templates)):
            _ = self._rules  # now, or a fault in them would pass for an answer that is unreadable
        for name in family.spec.scripts.keys() & self.models.keys():
            where = place(family.path, "scripts", name)
            raise InputError("a model has this name too", where=where, fix="Rename one.")

    def read_codes(self, record: ResponseRecord) -> dict[str, Value]:
        """What the rules read in an answer. Of two coders of one code, the first that can does."""
        codes: dict[str, Value] = {}
        for coder in self._rules[1]:
            for _, read in coder.read([Answer("", record)]):
                codes = {n: _whole(value) for n, value in read.items() if value is not None} | codes
        return codes

    @property
    def codes(self) -> tuple[Code, ...]:
        return self._rules[0]

    @cached_property
    def _rules(self) -> tuple[tuple[Code, ...], list["RuleCoder"]]:
        # The one place where generation looks ahead to coding: a turn may depend on a code.
        from panoptes.coding.codebook import load_codebook
        from panoptes.coding.coders.rules import RuleCoder

        names = [name for name, coder in self.study.spec.coders.items() if coder.rules]
        if not names:
            return (), []
        codebook = load_codebook(self.study)
        return codebook.codes, [RuleCoder(self.study, name, codebook) for name in names]


def _whole(value: Value) -> Value:
    """So that an offer of 5 is printed as 5, and not as 5.0."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value) if isinstance(value, str) else value
