"""`panoptes evals`: one module per subcommand."""

from panoptes.cli.evals.group import command

__all__ = ["command"]
