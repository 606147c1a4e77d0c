"""The `panoptes` command. Modules are imported on demand, so that `--help` is quick."""

import sys
from importlib import import_module
from typing import Any

import click

from panoptes import __version__
from panoptes.core.errors import EXIT_INCOMPLETE, PanoptesError
from panoptes.dispatch.tuning import collect_rarely

# In the order of a study's life. Each has its module, which defines it by name or as `command`.
COMMANDS = {
    "demo": "demo",
    "init": "init",
    "generate": "generate",
    "power": "papers",
    "freeze": "papers",
    "run": "sweeps",
    "status": "sweeps",
    "failures": "failures",
    "pause": "sweeps",
    "resume": "sweeps",
    "stop": "sweeps",
    "show": "show",
    "batches": "batches",
    "import": "import_",
    "code": "code",
    "report": "report",
    "export": "papers",
    "seal": "seal",
    "verify": "verify",
    "evals": "evals",
    "gateway": "gateway",
    "worker": "fleet",
    "workers": "fleet",
    "writer": "fleet",
    "flower": "fleet",
    "simulate": "simulate",
}


class _Panoptes(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = import_module(f"panoptes.cli.{COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, "command", None) or getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PanoptesError as error:
            _leave(str(error), error.exit_code)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except OSError as error:
            _leave(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
        except KeyboardInterrupt:
            _leave("interrupted. Run the command again to continue.", EXIT_INCOMPLETE)


def _leave(message: str, exit_code: int) -> None:
    from panoptes.cli.output import printable

    click.echo(f"Error: {printable(message)}", err=True)
    sys.exit(exit_code)


@click.group(cls=_Panoptes, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="panoptes")
def main() -> None:
    """Put factorial scenarios to language models, code the answers blind, and report."""
    collect_rarely()
