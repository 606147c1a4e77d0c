"""A gateway's folder: a study with no plan, whose `study.toml` gives models' terms."""

import re
from pathlib import Path

from panoptes.core.errors import InputError
from panoptes.study.files import append_lines, read_text, write_whole
from panoptes.study.folder import SPEC_NAME, Study, open_study
from panoptes.study.logs import hold

_SPEC = """\
# The gateway relays calls to any model. Name one here to give it limits, a price or a bound.
# `--budget` is kept here, as budget_usd.

# [models.local]
# model = "lab/llama"
# price = { input = 0.2, output = 0.6 }
# max_tokens = 8192    # the most that it can write, for requests that do not say
# limits = { requests_per_minute = 600 }
"""
_BUDGET = re.compile(r"""^[ \t]*["']?budget_usd["']?[ \t]*=[ \t]*[^\s#]+""", re.MULTILINE)


def open_gateway(folder: Path) -> Study:
    """Make the folder if it is absent."""
    if not (folder / SPEC_NAME).exists():
        if any(path.is_file() for path in (folder, *folder.parents)):
            raise InputError("this is a file, or inside one", where=folder, fix="Name a folder.")
        write_whole(folder / SPEC_NAME, _SPEC.encode())
    if (study := open_study(folder)).spec.families:
        raise InputError("this study has a plan of its own", where=folder, fix="Name a new folder.")
    if not study.is_gateway:
        study.logs.folder.mkdir(exist_ok=True)
        append_lines(study.logs.path("gateway"), ())
    return study


def with_budget(study: Study, budget_usd: float | None) -> Study:
    """Write a cap into a gateway's `study.toml`, if one is given, so that later runs keep it."""
    if budget_usd is None or budget_usd == study.spec.budget_usd:
        return study
    with hold(study.logs, "run"):  # or a gateway that is running here would adopt it
        setting, text = f"budget_usd = {float(budget_usd)}", read_text(study.path)
        if study.spec.budget_usd is not None:
            text = _BUDGET.sub(setting, text, count=1)
        else:
            text = f"{setting}\n{text}"
        write_whole(study.path, text.encode())
    return open_study(study.root)
