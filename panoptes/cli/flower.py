import click

from panoptes.cli.engine import PORT, broker_option


@click.command("flower")
@broker_option
@click.option("--host", metavar="HOST", default="127.0.0.1", show_default=True)
@click.option("--port", type=PORT, metavar="PORT", default=5555, show_default=True)
def command(broker: str, host: str, port: int) -> None:
    """Watch a fleet's workers and tasks in a browser.

    On any host but loopback, PANOPTES_FLOWER_LOGIN must hold USER:PASSWORD.
    """
    from panoptes.api.fleet import serve_flower

    serve_flower(broker, host, port)
