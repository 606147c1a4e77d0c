import pytest

import panoptes
from panoptes.analysis.planning.freezing import terms_of
from panoptes.analysis.wording import load_labels
from panoptes.coding.codebook import load_codebook
from panoptes.generation.design import load_design
from panoptes.generation.plan import plan
from panoptes.study.folder import family_hashes, open_study

FAMILY = (
    'name = "f"\ntemplate = "{{ tone }} {{ n }}"\nfactors = { tone = ["A", "B"], n = [1, 2] }\n'
)
CODEBOOK = 'version = "1"\n[codes.pick]\nquestion = "Which?"\nvalues = ["YES", "NO"]\n'
FACTOR_LABELS = 'labels.tone = "the  tone"\nlevel_labels.n = { 1 = "one", 2 = " " }\n'
CODE_LABELS = 'label = "the pick"\nvalue_labels = { yes = "agreeing" }\n'


def study_with(root, family="", codebook=""):
    settings = 'families = ["f.toml"]\ncodebook = "c.toml"\nmodels.m.model = "sim/m"\n'
    (root / "study.toml").write_text(settings)
    (root / "f.toml").write_text(FAMILY + family)
    (root / "c.toml").write_text(CODEBOOK + codebook)
    return open_study(root)


def test_what_has_no_label_goes_by_its_name(tmp_path):
    labels = load_labels(load_design(study_with(tmp_path, FACTOR_LABELS, CODE_LABELS)))
    assert [labels.factor(name) for name in ("tone", "n")] == ["the tone", "n"]
    assert [labels.level("n", level) for level in "12"] == ["one", "2"]
    assert [labels.code(name) for name in ("pick", "other")] == ["the pick", "other"]
    assert [labels.outcome(f"pick={value}") for value in ("YES", "NO")] == ["agreeing", "NO"]


def test_a_label_changes_no_call_no_codebook_no_stop_and_no_frozen_plan(tmp_path):
    def identities(study):
        calls = [cell.remaining({}).call.id for source in plan(study) for cell in source.cells()]
        frozen = terms_of(load_design(study), None)
        return calls, load_codebook(study), family_hashes(study), frozen

    before = identities(study_with(tmp_path))
    assert identities(study_with(tmp_path, FACTOR_LABELS, CODE_LABELS)) == before
    assert identities(study_with(tmp_path, "version = 2\n")) != before


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ('labels.tones = "x"', 'labels.tones: "tones" is not a factor of this family. Did'),
        ('level_labels.tone.C = "x"', '"C" is not a level of tone. Choose from: A, B.'),
    ],
)
def test_a_label_for_a_dropped_factor_or_level_is_named_and_stops_nothing(
    tmp_path, family, message
):
    study_with(tmp_path, family)
    assert message in " ".join(panoptes.generate(tmp_path).warnings)


def test_a_label_for_a_dropped_value_is_named_and_stops_nothing(tmp_path):
    study_with(tmp_path, codebook='value_labels.MAYBE = "x"')
    message = '"MAYBE" has a label, and is not a value of pick. Choose from: YES, NO.'
    assert message in " ".join(panoptes.generate(tmp_path).warnings)
