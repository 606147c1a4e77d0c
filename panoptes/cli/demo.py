from pathlib import Path

import click

from panoptes.cli.progress import Display
from panoptes.cli.report import print_report
from panoptes.cli.terminal import note, say


@click.command("demo")
@click.argument("folder", metavar="[DIR]", type=click.Path(path_type=Path), default="demo")
def command(folder: Path) -> None:
    """Run the whole pipeline on an example study and the simulator.

    It needs no key and no server, and ends in a report. DIR is ./demo by default.
    """
    from panoptes.api.demo import demo
    from panoptes.dispatch.runner import Engine

    with Display() as display:
        report = demo(folder, engine=Engine(watch=display.show), on_progress=note)
    say()
    print_report(report)
    say(f"The study is in {folder}. `panoptes init DIR` starts your own.")
