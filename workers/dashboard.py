"""Flower, watching the fleet."""

import logging
import os
from contextlib import suppress

from flower import urls
from flower.app import Flower
from flower.command import apply_env_options, extract_settings, setup_logging
from tornado.options import options

from panoptes.dispatch.backends.celery.launch import flower_login
from workers.app import leave, make_app


def serve_flower(url: str, host: str, port: int) -> None:
    apply_env_options()
    options.address, options.port = host, port
    if login := flower_login(host, os.environ):
        options.basic_auth = [login]
        # Flower would serve this page to anyone.
        urls.handlers[:] = [route for route in urls.handlers if "/metrics" not in str(route)]
    extract_settings()
    setup_logging()
    flower = Flower(capp=make_app(url), options=options, **urls.settings)
    flower.start_http_server()
    logging.getLogger("panoptes").info("Flower is at http://%s:%d", host, port)
    # Workers send no task events until they are asked, and Flower first asks after 5 s.
    flower.io_loop.add_callback(flower.events.on_enable_events)
    with suppress(KeyboardInterrupt):
        flower.start()
    leave(os.EX_OK)
