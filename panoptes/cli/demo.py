from pathlib import Path

import click

from panoptes.cli.output import note, say, working
from panoptes.cli.report import say_wrapped


@click.command("demo")
@click.argument("folder", metavar="[DIR]", type=click.Path(path_type=Path), default="demo")
def command(folder: Path) -> None:
    """Run the whole pipeline on an example study and the simulator.

    It needs no key and no server, and ends in a report. DIR is ./demo by default.
    """
    from panoptes.api.demo import demo

    with working(""):
        report = demo(folder, on_progress=note)
    say("\nWhat the report found in these simulated answers, for example:")
    for finding in [finding for finding in report.findings if " moved " in finding][:2]:
        say_wrapped(finding, "- ")
    say(f"\nOpen it in a browser: {report.page.resolve().as_uri()}")
    say("`panoptes init DIR` starts a study of your own.")
