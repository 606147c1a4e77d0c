"""`panoptes evals cost`."""

from typing import TYPE_CHECKING

import click

from panoptes.cli.evals.group import finish_reading, mongo_option
from panoptes.cli.terminal import note, print_json, print_table, progress_bar, say
from panoptes.core.spelling import counted, usd

if TYPE_CHECKING:
    from panoptes.trajectories.index.documents import Spend

_GROUPINGS = ("run", "model", "role")


@click.command("cost")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option(
    "--by",
    type=click.Choice(_GROUPINGS, case_sensitive=False),
    multiple=True,
    help="Print only this table. May repeat.",
)
@mongo_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the tables.")
def command(paths: tuple[str, ...], by: tuple[str, ...], mongo: str | None, as_json: bool) -> None:
    """Total the cost of runs by run, model and role.

    Each call is priced by itself, on its own date. A call with no price or no token count makes
    its totals unknown. With no PATH, this totals all that is in the index.
    """
    from panoptes.api.evals import eval_costs
    from panoptes.trajectories.storage.locations import shown

    with progress_bar("Reading") as on_progress:
        costs = eval_costs(paths, mongo=mongo, on_progress=on_progress)
    if as_json:
        print_json(costs)
    elif costs.by_run or not costs.unreadable:  # with nothing read, a total of 0 would be false
        runs = {shown(archive): spend for archive, spend in costs.by_run.items()}
        tables = {"run": runs, "model": costs.by_model, "role": costs.by_role}
        for grouping in by or _GROUPINGS:
            header = (grouping, "calls", "input tokens", "output tokens", "cost")
            print_table(header, [_row(name, spend) for name, spend in tables[grouping].items()])
            say()
        say(f"Total: {_amount(costs.total)} for {counted(costs.total.calls, 'call')}.")
        if unpriced := costs.total.unpriced_calls:
            note(f"There is no price or no token count for {counted(unpriced, 'call')}.")
    finish_reading(costs.unreadable)


def _row(name: str, spend: "Spend") -> tuple[str, ...]:
    tokens = (spend.input_tokens, spend.output_tokens)
    uncounted = spend.unpriced_calls and not any(tokens)
    counts = ("unknown" if uncounted else f"{count:,}" for count in tokens)
    return name, f"{spend.calls:,}", *counts, _amount(spend)


def _amount(spend: "Spend") -> str:
    partly = spend.usd is None and spend.known_usd
    return f"{usd(spend.known_usd)} + unknown" if partly else usd(spend.usd)
