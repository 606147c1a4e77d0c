"""Small studies, written on the spot."""

from datetime import UTC, datetime

from panoptes.core.records import ResponseRecord, text_sha256
from panoptes.generation.design import load_design
from panoptes.generation.plan import plan
from panoptes.study.folder import open_study
from panoptes.study.log_writer import open_writer

MODEL = '[models.a]\nmodel = "sim/a"\n'


def write(root, family, *, top="", models=MODEL, files=None):
    """`family` is the spec of the family `f`, after its name."""
    texts = {
        "study.toml": f'families = ["f.toml"]\n{top}\n{models}',
        "f.toml": f'name = "f"\n{family}',
        **(files or {}),
    }
    root.mkdir(exist_ok=True)
    for name, text in texts.items():
        (root / name).write_bytes(text.encode())
    return root


def grid(*sizes, top=""):
    """A family with the factors x0, x1 and so on, all of which change the prompt."""
    names = [f"x{number}" for number in range(len(sizes))]
    template = " ".join(f"{{{{ {name} }}}}" for name in names)
    levels = "".join(f"{x} = {list(range(size))}\n" for x, size in zip(names, sizes, strict=True))
    return f'{top}\ntemplate = "{template}"\n[factors]\n{levels}'


def vignettes(root):
    return list(load_design(open_study(root)).vignettes())


def prompts(root):
    return [vignette.prompt for vignette in vignettes(root)]


def calls(root):
    return [call for source in plan(open_study(root)) for call in source.cells()]


def answer_all(root, origin="simulated"):
    """Log an answer to every turn of every cell, as a run would."""
    records = [
        ResponseRecord(
            response_id=turn.response_id,
            vignette_id=call.vignette_id,
            family=call.family,
            model=call.model.model,
            epoch=call.epoch,
            turn=number,
            params=call.params,
            system=call.system,
            prompt=turn.prompt,
            prompt_sha256=text_sha256(turn.prompt),
            response=f"{call.model.model_id} on {turn.prompt}",
            stop_reason="end",
            options=call.model.options,
            origin=origin,
            run_id="test",
            run_at=datetime(2026, 1, 1, tzinfo=UTC),
        )
        for call in calls(root)
        for number, turn in enumerate(call.turns)
    ]
    with open_writer(open_study(root).logs) as writer:
        writer.append("responses", records)
    return records
