"""`python -m panoptes` is the `panoptes` command."""

from panoptes.cli.main import main

main(prog_name="panoptes")
