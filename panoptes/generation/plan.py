"""The calls that a study's specs ask for: a lane for each model."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, compress, repeat

from panoptes.core.calls import Call, Lane, Shortcuts, Turn
from panoptes.core.errors import InputError
from panoptes.core.identity import model_hash, response_id, response_ids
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
    lanes = []
    for name, model in study.spec.models.items():
        walk = (model, epochs, questions, shuffle)
        calls = partial(_calls, *walk)
        shortcuts = Shortcuts(ids=partial(_ids, *walk), pick=calls)
        lanes.append(Lane(name, model, len(design) * epochs, calls, shortcuts=shortcuts))
    return tuple(lanes)


def _calls(
    model: ModelSpec,
    epochs: int,
    questions: Questions[int],
    shuffle: Shuffle,
    wanted: Iterable[int] | None = None,
) -> Iterator[Call]:
    asked, cells = model_hash(model), _cells(epochs, shuffle)
    for epoch, position in cells if wanted is None else compress(cells, wanted):
        question = questions[position]
        assert question
        v, hashes = question.vignette, question.hashes
        turns = [
            Turn(response_id(hashes[turn], asked, epoch, turn), prompt, v.schemas[turn])
            for turn, prompt in enumerate(v.prompts)
        ]
        yield Call(model, tuple(turns), v.vignette_id, v.system, v.family, v.params, epoch)


def _ids(
    model: ModelSpec, epochs: int, questions: Questions[int], shuffle: Shuffle
) -> Iterator[tuple[list[str], list[str]]]:
    asked = model_hash(model)
    for epoch, run in shuffle.cells(epochs):
        cells = [question.hashes for at in run if (question := questions[at])]
        turns = response_ids(chain.from_iterable(map(enumerate, cells)), asked, epoch)
        ends = accumulate(map(len, cells))
        yield turns, turns if len(turns) == len(cells) else [turns[end - 1] for end in ends]


def _cells(epochs: int, shuffle: Shuffle) -> Iterator[tuple[int, int]]:
    """Each cell's epoch, and its vignette's position in the design."""
    return chain.from_iterable(zip(repeat(epoch), run) for epoch, run in shuffle.cells(epochs))
