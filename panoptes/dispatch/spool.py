"""Where answers wait on a caller's own disk while no writer has confirmed them."""

import logging
import os
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from platformdirs import user_state_path

from panoptes.core.records import LOG_VERSION
from panoptes.dispatch.tickets import Parcel
from panoptes.study.logs.durable import write_whole

log = logging.getLogger("panoptes")


class Spool:
    """Any process may deliver any file here: the writer logs an answer once."""

    def __init__(self) -> None:
        self.folder = Path(
            os.environ.get("PANOPTES_SPOOL") or user_state_path("panoptes") / "spool"
        )

    def keep(self, parcel: Parcel) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(self._path(parcel), msgspec.json.encode(parcel))

    def drop(self, parcel: Parcel) -> None:
        with suppress(OSError):
            self._path(parcel).unlink()

    def studies(self) -> set[str]:
        return {path.name.partition(".")[0] for path in self.folder.glob("[!.]*.json")}

    def parcels(self, study: str, *, but: Container[str] = ()) -> Iterator[Parcel]:
        for path in sorted(self.folder.glob(f"{study}.*.json")):
            if path.stem.partition(".")[2] in but:
                continue
            try:
                fields = msgspec.json.decode(path.read_bytes(), type=dict)
                if fields.get("v") == LOG_VERSION:  # a newer Panoptes will deliver its own
                    yield msgspec.convert(fields, Parcel)
            except FileNotFoundError:
                continue  # another process has just delivered it
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                log.warning("%s is damaged (%s), and has been set aside", path, error)
                path.replace(path.with_suffix(".damaged"))

    def _path(self, parcel: Parcel) -> Path:
        return self.folder / f"{parcel.study}.{parcel.id}.json"
