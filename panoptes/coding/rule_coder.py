"""Rule coders, which apply the rules of `study.toml` to each answer."""

from collections import defaultdict
from collections.abc import Iterable

from panoptes.coding.options import ShownOptions
from panoptes.coding.order_rules import ItemReader, OptionReader, Questionnaire
from panoptes.coding.rules import RuleReader
from panoptes.coding.values import plain
from panoptes.core.codebook import Codebook, Coding, Place, Value, place_of
from panoptes.core.errors import InputError
from panoptes.core.records import Answer, ResponseRecord
from panoptes.core.text import choose_from
from panoptes.generation.design import load_design
from panoptes.study.folder import Study
from panoptes.study.toml import place


class RuleCoder:
    """A `[coders.NAME]` that has `rules`. `options` saves it from loading the design again."""

    def __init__(
        self,
        study: Study,
        name: str,
        codebook: Codebook,
        reader: type[RuleReader] = RuleReader,
        options: ShownOptions | None = None,
    ) -> None:
        rule_coders = [known for known, spec in study.spec.coders.items() if spec.rules]
        if name not in rule_coders:
            fix = choose_from(name, rule_coders)
            raise InputError(f'there is no rule coder "{name}"', where=study.path, fix=fix)
        self.name, self.spec = name, study.spec.coders[name]
        options = options or ShownOptions(lambda: load_design(study))
        codes = defaultdict(list)
        for code in codebook.codes:
            codes[code.item.code if code.item else code.name].append(code)
        self._readers: list[RuleReader] = []
        for code_name, rule in self.spec.rules.items():
            where = place(study.path, "coders", name, "rules", code_name)
            if code_name not in codes:
                cause = f'the codebook has no code "{code_name}"'
                raise InputError(cause, where=where, fix=choose_from(code_name, codes))
            first = codes[code_name][0]
            if first.item:
                items = Questionnaire(first.item.order, rule, options, where)
                self._readers += (ItemReader(study, one, items, where) for one in codes[code_name])
            elif first.order:
                self._readers.append(OptionReader(study, first, rule, options, where))
            else:
                self._readers.append(reader(study, first, rule, where))

    def read(self, record: ResponseRecord, place: Place) -> dict[str, Value | None]:
        """Return the value of each code that applies to an answer, or None where it has none."""
        if self.spec.turn not in (None, place.turn):
            return {}
        return {one.code.name: one(record) for one in self._readers if one.code.applies_to(place)}

    def coding(self, answer: Answer) -> Coding | None:
        """Return what the rules can read in an answer, if anything."""
        read = self.read(answer.record, place_of(answer))
        if codes := {name: plain(value) for name, value in read.items() if value is not None}:
            response_id = answer.record.response_id
            return Coding(response_id=response_id, coder=self.name, kind="rule", codes=codes)
        return None

    def uncoded(self, answers: Iterable[Answer]) -> dict[str, list[str]]:
        """Return the codes that their rules could not read, by response id."""
        found = {}
        for answer in answers:
            read = self.read(answer.record, place_of(answer))
            if unread := [name for name, value in read.items() if value is None]:
                found[answer.record.response_id] = unread
        return found
