"""`python -m workers provider|writer|flower`. The broker is `PANOPTES_BROKER`.

People start these through `panoptes worker`, `writer` and `flower`, which check the input.
"""

import sys

if sys.argv[1:2] == ["provider"]:
    # Before anything imports Celery: `celery -P gevent` leaves kombu's `sleep` unpatched, and
    # reconnecting then freezes every call in flight.
    from gevent import monkey

    monkey.patch_all()

import logging
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from panoptes.core.errors import PanoptesError
from panoptes.dispatch.tuning import collect_rarely


def main() -> None:
    """Start the provider worker, the writer or Flower, as the command line says."""
    collect_rarely()
    parser = ArgumentParser(prog="python -m workers")
    roles = parser.add_subparsers(dest="role", required=True)
    provider = roles.add_parser("provider")
    provider.add_argument("--provider", action="append", required=True)
    provider.add_argument("--concurrency", type=int, default=200)
    provider.add_argument("--events", action="store_true", help="tell Flower of the first task too")
    writer = roles.add_parser("writer")
    writer.add_argument("folder", type=Path)
    for role in (provider, writer):
        role.add_argument("--lifeline", action="store_true", help="stop when input closes")
    flower = roles.add_parser("flower")
    flower.add_argument("--host", default="127.0.0.1")
    flower.add_argument("--port", type=int, default=5555)
    args = parser.parse_args()
    if not (url := os.environ.get("PANOPTES_BROKER")):
        parser.error("PANOPTES_BROKER must hold the broker's URL")
    logging.basicConfig(format=f"%(asctime)s {args.role} %(process)d: %(message)s")
    logging.getLogger("panoptes").setLevel(logging.INFO)
    try:
        _serve(args, url)
    except PanoptesError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def _serve(args: Namespace, url: str) -> None:
    """Run the process of the chosen role against the broker at `url`, until it is stopped."""
    if args.role == "provider":
        from panoptes.dispatch.celery.launch import start_simulator
        from workers.provider import ProviderWorker

        env = dict(os.environ)
        if "sim" in args.provider and not env.get("SIM_BASE_URL"):
            env["SIM_BASE_URL"] = start_simulator()
        worker = ProviderWorker(url, args.provider, args.concurrency, env)
        worker.serve(events=args.events, lifeline=args.lifeline)
    elif args.role == "writer":
        from workers.writer import WriterWorker

        WriterWorker(url, args.folder, lifeline=args.lifeline).serve()
    else:
        from workers.flower import serve_flower

        serve_flower(url, args.host, args.port)


if __name__ == "__main__":
    main()
