"""The two collections in Mongo. They are derived, so dropping them loses nothing."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
from pymongo import MongoClient, ReplaceOne
from pymongo.database import Database
from pymongo.errors import ConfigurationError, ConnectionFailure, OperationFailure, PyMongoError

from panoptes.core.errors import InputError, PanoptesError, refuse_newer
from panoptes.trajectories.index.documents import INDEX_VERSION, Run, Trajectory
from panoptes.trajectories.index.listing import Condition, Query
from panoptes.trajectories.storage.locations import is_s3, shown

_PATIENCE_MS = 3000
_ORDER = [("archive", 1), ("position", 1)]
_EXAMPLE = "It looks like mongodb://127.0.0.1:27017/panoptes; percent-encode a password in it."
_NOT_ALLOWED = (13, 18)  # Mongo's codes for Unauthorized and AuthenticationFailed


class Index:
    """Get one from `open_index`. `roots` are files, folders or prefixes; none means all."""

    def __init__(self, database: Database[dict[str, Any]]) -> None:
        self._runs = database["runs"]
        self._trajectories = database["trajectories"]

    def check_version(self) -> None:
        if newer := self._runs.find_one({"v": {"$gt": INDEX_VERSION}}, {"v": True}):
            fix = "Upgrade Panoptes, or index into another database."
            refuse_newer(newer["v"], INDEX_VERSION, what="the index", fix=fix)

    def require(self, roots: Sequence[str]) -> None:
        """Refuse to answer for what was never indexed: no rows and no cost would be false."""
        for root in roots:
            if not self._runs.find_one(_below([root])):
                fix = "Run `panoptes evals index` on it, or add --no-index."
                raise InputError("the index has no archive from here", where=shown(root), fix=fix)
        if not roots and not self._runs.find_one():
            raise InputError("the index is empty", fix="Fill it with `panoptes evals index PATH`.")

    def prepare(self) -> None:
        self._trajectories.create_index(_ORDER)

    def runs(self, roots: Sequence[str]) -> list[Run]:
        found = self._runs.find(_below(roots)).sort("archive")
        return msgspec.convert(list(found), list[Run])

    def versions(self, roots: Sequence[str]) -> dict[str, str]:
        found = self._runs.find(_below(roots), {"archive": True, "version": True})
        return {run["archive"]: run["version"] for run in found}

    def archives(self, roots: Sequence[str]) -> set[str]:
        """Every archive with a document, also one whose indexing was cut short."""
        return {*self._trajectories.distinct("archive", _below(roots)), *self.versions(roots)}

    def put(self, run: Run, rows: Sequence[Trajectory]) -> None:
        """The run's document goes in last, so that it marks its samples as complete."""
        self.remove(run.archive)
        if rows:
            self._trajectories.bulk_write(
                [_upsert(f"{row.archive}#{row.position}", row) for row in rows], ordered=False
            )
        self._runs.bulk_write([_upsert(run.archive, run)])

    def remove(self, archive: str) -> None:
        self._runs.delete_one({"_id": archive})
        self._trajectories.delete_many({"archive": archive})

    def select(
        self, roots: Sequence[str], conditions: Sequence[Condition], limit: int | None
    ) -> tuple[list[Trajectory], int]:
        """The first `limit` matches, and how many there are in all."""
        query = {"$and": [_below(roots), *(condition.query for condition in conditions)]}
        found = self._trajectories.find(query, sort=_ORDER, limit=limit or 0)
        rows = [msgspec.convert(document, Trajectory) for document in found]
        return rows, self._trajectories.count_documents(query) if len(rows) == limit else len(rows)


@contextmanager
def open_index(url: str) -> Iterator[Index]:
    """Connect to the database that `url` names, or else to `panoptes`. No error quotes `url`."""
    if not url.startswith(("mongodb://", "mongodb+srv://")):
        raise InputError("this is not a Mongo address", fix=_EXAMPLE)
    options: dict[str, Any] = {"serverSelectionTimeoutMS": _PATIENCE_MS}
    try:
        client = MongoClient[dict[str, Any]](url, **({} if "SelectionTimeout" in url else options))
    except (ConfigurationError, ValueError):
        raise InputError("the Mongo address cannot be used", fix=_EXAMPLE) from None
    try:
        with client:
            index = Index(client.get_default_database("panoptes"))
            index.check_version()
            yield index
    except ConnectionFailure:
        servers = client.topology_description.server_descriptions()
        raise PanoptesError(
            f"Mongo does not answer at {', '.join(f'{host}:{port}' for host, port in servers)}",
            fix="Start it, or unset PANOPTES_MONGO_URL to read the archives themselves.",
        ) from None
    except PyMongoError as error:
        if isinstance(error, OperationFailure) and error.code in _NOT_ALLOWED:
            fix = "Check the user, password and authSource in its address."
            raise InputError("Mongo refused access", fix=fix) from None
        raise PanoptesError(f"Mongo failed: {error}") from None


def _below(roots: Sequence[str]) -> Query:
    places: list[Query] = []
    for root in roots:
        separator = "/" if is_s3(root) else os.sep
        folder = re.escape(root.removesuffix(separator) + separator)
        places += [{"archive": root}, {"archive": {"$regex": f"^{folder}"}}]
    return {"$or": places} if places else {}


def _upsert(key: str, document: Run | Trajectory) -> ReplaceOne[dict[str, Any]]:
    fields = {"v": INDEX_VERSION, **msgspec.to_builtins(document)}
    return ReplaceOne({"_id": key}, fields, upsert=True)
