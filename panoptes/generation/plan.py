"""The calls that a study's specs ask for: a lane for each model."""

from collections.abc import Iterator
from functools import partial

from panoptes.core.calls import Call, Lane, Turn
from panoptes.core.errors import InputError
from panoptes.core.identity import model_hash, response_id
from panoptes.core.models import ModelSpec
from panoptes.generation.design import Design, load_design, require_vignettes
from panoptes.generation.questions import Questions
from panoptes.generation.rehearsal import rehearse
from panoptes.generation.shuffle import Shuffle
from panoptes.study.folder import Study


def plan(study: Study, design: Design | None = None) -> tuple[Lane, ...]:
    """A lane for each model; none for a study of imports alone. Spec errors are raised here."""
    if not study.spec.families and not study.spec.models:
        return ()
    design = load_design(study) if design is None else design
    require_vignettes(study, design)
    if not study.spec.models:
        fix = 'Add one, as in [models.demo] with model = "sim/demo".'
        raise InputError("the study has no models", where=study.path, fix=fix)
    questions = Questions(design.__getitem__)
    for position in rehearse(design):
        questions[position]
    shuffle, epochs = Shuffle(design, study.spec.seed), study.spec.epochs
    return tuple(
        Lane(name, model, len(design) * epochs, partial(_calls, model, epochs, questions, shuffle))
        for name, model in study.spec.models.items()
    )


def _calls(
    model: ModelSpec, epochs: int, questions: Questions[int], shuffle: Shuffle
) -> Iterator[Call]:
    asked = model_hash(model)
    for epoch, positions in shuffle.cells(epochs):
        for position in positions:
            question = questions[position]
            assert question
            v, hashes = question.vignette, question.hashes
            turns = [
                Turn(response_id(hashes[turn], asked, epoch, turn), prompt, v.schemas[turn])
                for turn, prompt in enumerate(v.prompts)
            ]
            yield Call(model, tuple(turns), v.vignette_id, v.system, v.family, v.params, epoch)
