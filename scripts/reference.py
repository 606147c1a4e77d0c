"""Print docs/reference/commands.md, from the commands' own `--help`."""

from collections.abc import Iterator

import click

from panoptes.cli.main import main


def contexts(
    command: click.Command, name: str, parent: click.Context | None
) -> Iterator[click.Context]:
    settings = command.context_settings | {"terminal_width": 100, "max_content_width": 100}
    context = click.Context(command, parent, name, **settings)
    yield context
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            yield from contexts(command.get_command(context, child), child, context)


def reference() -> str:
    intro = "# Commands\n\nThis is what `--help` prints; `make reference` rewrites the page.\n"
    return intro + "".join(
        f"\n## {context.command_path}\n\n```text\n{context.get_help()}\n```\n"
        for context in contexts(main, "panoptes", None)
    )


if __name__ == "__main__":
    print(reference(), end="")
