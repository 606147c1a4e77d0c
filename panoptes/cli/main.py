"""The `panoptes` command, which finds its subcommands and turns errors into exit codes."""

import sys
from importlib import import_module
from typing import Any

import click

from panoptes import __version__
from panoptes.cli.output import note
from panoptes.core.errors import EXIT_INCOMPLETE, PanoptesError
from panoptes.dispatch.tuning import collect_rarely

# The module of each command, in the order of a study's life.
COMMANDS = {
    "demo": "reports",
    "init": "studies",
    "generate": "studies",
    "power": "reports",
    "freeze": "reports",
    "run": "runs",
    "status": "runs",
    "failures": "runs",
    "pause": "runs",
    "resume": "runs",
    "stop": "runs",
    "show": "studies",
    "batches": "runs",
    "import": "studies",
    "code": "coding",
    "report": "reports",
    "export": "reports",
    "seal": "reports",
    "verify": "studies",
    "evals": "evals",
    "gateway": "servers",
    "worker": "servers",
    "workers": "servers",
    "writer": "servers",
    "flower": "servers",
    "simulate": "servers",
}


class _MainGroup(click.Group):
    """The top-level group, which imports a command's module only when the command is wanted."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the commands' names, in the order that `--help` lists them."""
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and return the command of this name, or return None if there is none."""
        if cmd_name not in COMMANDS:
            return None
        members = vars(import_module(f"panoptes.cli.{COMMANDS[cmd_name]}")).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, and end an expected error with its message and its exit code."""
        try:
            return super().invoke(ctx)
        except PanoptesError as error:
            message, exit_code = str(error), error.exit_code
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            exit_code = 1
        except KeyboardInterrupt:
            message, exit_code = "interrupted. Run the command again to continue.", EXIT_INCOMPLETE
        note(f"Error: {message}")
        sys.exit(exit_code)


@click.group(cls=_MainGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="panoptes")
def main() -> None:
    """Put factorial scenarios to language models, code the answers blind, and report."""
    collect_rarely()
