"""Install the servers that the tests use, where PATH lacks them: from conda-forge, with no sudo.

A server that cannot be had is named, and its tests then skip. In CI they fail.
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve

PACKAGES = {
    "redis-server": "redis-server",
    "mongod": "mongodb",
    "weed": "seaweedfs",
    "docker-compose": "docker-compose",  # only to validate our file, which needs no engine
}


async def fetch(package: str, prefix: Path) -> None:
    records = await solve(["conda-forge"], [package], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


def main(tools: Path) -> None:
    (tools / "bin").mkdir(parents=True, exist_ok=True)
    for program, package in PACKAGES.items():
        link = tools / "bin" / program
        if shutil.which(program) or link.exists():
            continue
        print(f"Installing {package} into {tools}", flush=True)
        try:
            asyncio.run(fetch(package, tools / package))
        except Exception as error:  # rattler's errors share no base class
            print(f"Could not install {package}: {error}")
            print(f"Its tests will be skipped. To run them, put `{program}` on PATH.")
        else:
            link.unlink(missing_ok=True)
            link.symlink_to(tools / package / "bin" / program)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
    sys.stdout.flush()
    os._exit(0)  # rattler's threads can crash an interpreter that shuts down in order
