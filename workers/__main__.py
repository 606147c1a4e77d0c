"""`python -m workers provider|writer|flower`. The broker is `PANOPTES_BROKER`.

People start these through `panoptes worker`, `writer` and `flower`, which check the input.
"""

import sys

if sys.argv[1:2] == ["provider"]:
    # Before anything imports Celery: `celery -P gevent` leaves kombu's `sleep` unpatched, and
    # reconnecting then freezes every call in flight.
    from gevent import monkey

    monkey.patch_all()

from workers.roles import main

main()
