"""`panoptes evals index`."""

import click

from panoptes.cli.evals.group import finish_reading, mongo_option
from panoptes.cli.terminal import print_json, progress_bar, say
from panoptes.core.errors import InputError
from panoptes.core.spelling import counted


@click.command("index")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@mongo_option
@click.option("--json", "as_json", is_flag=True, help="Print the counts as JSON.")
def command(paths: tuple[str, ...], mongo: str | None, as_json: bool) -> None:
    """Index archives in Mongo, so that `evals ls` need not open them.

    Only new and changed archives are read, and those that have gone from PATH are forgotten. The
    index holds no transcript text, and can be dropped and made again at any time.
    """
    from panoptes.api.evals import index_archives
    from panoptes.api.extras import require_evals

    require_evals()
    if not mongo:
        raise InputError(
            "no Mongo is configured",
            fix="Set PANOPTES_MONGO_URL, for instance to mongodb://127.0.0.1:27017/panoptes. "
            "`evals ls` and `evals cost` also work without an index.",
        )
    with progress_bar("Indexing") as on_progress:
        done = index_archives(paths, mongo=mongo, on_progress=on_progress)
    if as_json:
        print_json(done)
    else:
        say(
            f"Indexed {counted(done.samples, 'sample')}. Archives: {done.added:,} added, "
            f"{done.changed:,} changed, {done.removed:,} removed, {done.unchanged:,} unchanged."
        )
    finish_reading(done.unreadable)
