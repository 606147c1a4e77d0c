"""The problems that `check` can find in a study, each kind under a short code."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from panoptes.core.errors import InputError

# The refusals that `allow` in study.toml lifts, each as Methods then describes it.
ALLOWABLE = {
    "ambiguous-turn": "a code whose `turn` is another question in different conversations",
    "blank-answers": "answers that were blank because they reached max_tokens",
    "broken-turn": "a later turn that could not be filled in with stand-in answers",
    "cell-error": "a spreadsheet's error in a table",
    "cell-format": "a workbook's cell that is not sent as it is shown",
    "confounded": "two factors whose levels always go together",
    "cut-prompt": "prompts that the server counted as shorter than they were",
    "empty-cell": "an empty cell of a table in a prompt",
    "fixed-seed": "one seed for several epochs",
    "lookalike-levels": "levels that differ only in capitals, spaces or a full stop",
    "lost-backslash": "a control character where a backslash may have been meant",
    "lost-log": "a log that lacks answers which were sealed",
    "missing-value": "a mark for a missing value, such as NA, in a prompt or a level",
    "no-logprobs": "a model that gives no log-probabilities for the rule that reads them",
    "same-option": "an option set against itself",
    "text-as-true": 'a text such as "false" that a template takes for true',
    "twin-levels": "two levels of a factor that give the same requests",
    "unconnected": "a sample of sets that does not connect all the items",
    "unfilled-name": "a name in braces that is sent as it stands",
    "unknown-level": "a template or an exclusion that names a level which does not exist",
    "unused-factor": "a factor that changes no request",
}


class Problem(Struct, frozen=True):
    """Something in a study that may not be what its author meant.

    An error would waste money or change a conclusion, and stops the command that would do so.
    A warning is of something unusual, whose result is right as it stands.
    """

    code: str
    where: str
    cause: str
    fix: str = ""
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        said = f"{self.where}: {self.cause.rstrip('.')}. {self.fix}".strip()
        return f"{said} [{self.code}]" if self.severity == "error" else said


class RefusedError(InputError):
    """The error for `problems` that stopped a command before it changed anything."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        lines = list(map(str, problems))
        if codes := sorted({problem.code for problem in problems} & ALLOWABLE.keys()):
            quoted = ", ".join(f'"{code}"' for code in codes)
            lines.append(f"If that is what you mean, begin study.toml with allow = [{quoted}].")
        super().__init__("\n".join(lines))
        self.problems = tuple(problems)
