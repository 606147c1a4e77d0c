"""The index: two collections in Mongo. They are derived, so dropping them loses nothing."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from pymongo import MongoClient, ReplaceOne, UpdateOne
from pymongo.database import Database
from pymongo.errors import ConfigurationError, ConnectionFailure, OperationFailure, PyMongoError

from panoptes.core.errors import InputError, PanoptesError, refuse_newer
from panoptes.trajectories.costs import Costs, costs_of
from panoptes.trajectories.listing import Listing, Query, Search, document
from panoptes.trajectories.store import (
    Archive,
    OnProgress,
    Unreadable,
    displayed_path,
    file_version,
    is_s3,
    list_archives,
    quietly,
)
from panoptes.trajectories.trajectory import (
    ArchivedRun,
    ArchiveSummary,
    Indexed,
    Payment,
    Selection,
    Trajectory,
    select,
)

INDEX_VERSION = 2  # raise this when the same archive comes to give other documents

_PATIENCE_MS = 3000
_ORDER = [("archive", 1), ("position", 1)]
_CURRENT = {"v": INDEX_VERSION}
_EXAMPLE = "It looks like mongodb://127.0.0.1:27017/panoptes; percent-encode a password in it."
_NOT_ALLOWED = (13, 18)  # Mongo's codes for Unauthorized and AuthenticationFailed


class Index:
    """A Mongo index of archives, which lists and prices samples without reading them again.

    Get one from `open_index`. `roots` are files, folders or prefixes, and none means all.

    Mongo answers for the samples that count whatever else is there. Those that share a slot or are
    invalid have the flag `in_question`, and go through `select` as they would without an index.
    """

    def __init__(self, database: Database[dict[str, Any]]) -> None:
        self._runs = database["runs"]
        self._trajectories = database["trajectories"]
        if newer := self._runs.find_one({"v": {"$gt": INDEX_VERSION}}, {"v": True}):
            fix = "Upgrade Panoptes, or index into another database."
            refuse_newer(newer["v"], INDEX_VERSION, what="the index", fix=fix)

    def listing(self, roots: Sequence[str], search: Search, on_progress: OnProgress) -> Listing:
        """Return the samples that match, having first indexed what is out of date."""
        stale, unreadable = self._catch_up(roots, on_progress)
        here = _below(roots) | _CURRENT
        query = {"$and": [here, {"in_question": {"$exists": False}}, *search.conditions]}
        order = [(f"order.{search.order}", -1), *_ORDER] if search.order else _ORDER
        found = self._find(query, order, search.limit or 0)
        is_cut = len(found) == search.limit
        total = self._trajectories.count_documents(query) if is_cut else len(found)
        listing = search.listing(self._select(roots), found, total)
        if not listing.total and not unreadable:
            names = (self._trajectories.distinct(f"{of}.name", here) for of in ("tops", "values"))
            search.check_names(*names)
        return replace(listing, stale=tuple(stale), unreadable=tuple(unreadable))

    def costs(self, on_progress: OnProgress) -> Costs:
        """Return what all the indexed runs cost."""
        _, unreadable = self._catch_up((), on_progress)
        runs = msgspec.convert(list(self._runs.find(_CURRENT).sort("archive")), list[ArchivedRun])
        payments: dict[str, list[Payment]] = defaultdict(list)
        for found in self._trajectories.find(_CURRENT, ["archive", "payments"], sort=_ORDER):
            payments[found["archive"]] += msgspec.convert(found["payments"], list[Payment])
        return costs_of(runs, payments, self._select(()), unreadable)

    def update(self, roots: Sequence[str], on_progress: OnProgress) -> Indexed:
        """Read what is new or changed below `roots`, and forget what has gone from there."""
        from panoptes.trajectories.summary import read_with

        for root in roots:
            if not self._archives([root]):
                list_archives(root)  # an empty place is a mistake, unless the index lists some
        archives = list_archives(roots, missing_ok=True)
        gone = self._archives(roots) - {archive.location for archive in archives}
        known = self._versions(roots, {})
        current = self._versions(roots, _CURRENT | {"read_with": read_with()})
        due = [each for each in archives if current.get(each.location) != each.version]
        samples, unreadable = self._read(due, on_progress)
        # A fresh index would not have an unreadable archive either.
        self._finish([*gone, *(archive.location for archive in unreadable)])
        changed = len(samples.keys() & known.keys())
        return Indexed(
            added=len(samples) - changed,
            changed=changed,
            removed=len(gone),
            unchanged=len(archives) - len(due),
            samples=sum(samples.values()),
            unreadable=tuple(unreadable),
        )

    def put(self, summary: ArchiveSummary) -> None:
        """Store an archive. The run's document goes in last, and marks its samples as complete."""
        archive = summary.run.archive
        self._remove(archive)
        writes = [
            _upsert(f"{archive}#{row.position}", document(row) | {"payments": payments})
            for row, payments in zip(summary.trajectories, summary.payments, strict=True)
        ]
        if writes:
            self._trajectories.bulk_write(writes, ordered=False)
        self._runs.bulk_write([_upsert(archive, summary.run)])

    def _catch_up(
        self, roots: Sequence[str], on_progress: OnProgress
    ) -> tuple[list[str], list[Unreadable]]:
        """Index again the changed local files, and the archives that an older release indexed.

        Returns the locations that were out of date, and the unreadable archives. S3 is not asked
        what has changed, so that it need not be up. Others may share the index, so an archive that
        is not on this machine is forgotten only where `roots` name its place.
        """
        self._require(roots)
        known, current = self._versions(roots, {}), self._versions(roots, _CURRENT)
        local = [root for root in roots if not is_s3(root)]
        present = {each.location: each.version for each in list_archives(local, missing_ok=True)}
        if not roots:
            present = {at: file_version(Path(at)) for at in known if Path(at).is_file()}
        gone = {at for at in known if roots and not is_s3(at) and at not in present}
        due = {at for at, version in present.items() if current.get(at) != version}
        due |= known.keys() - current.keys() - gone
        if not due and not gone:
            return [], []
        _, unreadable = self._read([Archive(at, "", at) for at in sorted(due)], on_progress)
        # An older document stays, so that its archive is named until it has been read.
        self._finish([*gone, *(each.location for each in unreadable if each.location in current)])
        return sorted(due | gone), unreadable

    def _require(self, roots: Sequence[str]) -> None:
        """Refuse to answer for what was never indexed: no rows and no cost would be false."""
        for root in roots:
            if not self._runs.find_one(_below([root])):
                fix = "Run `panoptes evals index` on it, or add --no-index."
                raise InputError(
                    "the index has no archive from here", where=displayed_path(root), fix=fix
                )
        if not roots and not self._runs.find_one():
            raise InputError("the index is empty", fix="Fill it with `panoptes evals index PATH`.")

    def _read(
        self, archives: Sequence[Archive], on_progress: OnProgress
    ) -> tuple[dict[str, int], list[Unreadable]]:
        """Index the archives, and return the sample count of each, and the unreadable ones."""
        from panoptes.trajectories.summary import read_summaries

        self._trajectories.create_index(_ORDER)
        self._trajectories.create_index("in_question", sparse=True)
        samples, unreadable = {}, list[Unreadable]()
        for summary in read_summaries(archives, unreadable, on_progress):
            self.put(summary)
            samples[summary.run.archive] = summary.run.samples
        return samples, unreadable

    def _finish(self, gone: Sequence[str]) -> None:
        """Remove the archives that are `gone`, and update each sample's `in_question` mark.

        It marks the copies, retries and invalid samples, which `select` may leave out.
        """
        for archive in gone:
            self._remove(archive)
        flagged = {each["_id"] for each in self._trajectories.find({"in_question": True}, ["_id"])}
        invalid = self._trajectories.find({"diagnostics": "invalidated"} | _CURRENT, ["_id"])
        due = {each["_id"] for each in invalid}
        for field in ("$id", "$slot"):
            pipeline: list[Query] = [
                {"$match": _CURRENT},
                {"$group": {"_id": field, "keys": {"$push": "$_id"}}},
                {"$match": {"keys.1": {"$exists": True}}},
            ]
            for group in self._trajectories.aggregate(pipeline, allowDiskUse=True):
                due.update(group["keys"])
        changes = [
            UpdateOne({"_id": key}, {"$set" if key in due else "$unset": {"in_question": True}})
            for key in due ^ flagged
        ]
        if changes:
            self._trajectories.bulk_write(changes, ordered=False)

    def _select(self, roots: Sequence[str]) -> Selection:
        """Return the `Selection` among the copies, retries and invalid samples below `roots`."""
        return select(self._find(_below(roots) | _CURRENT | {"in_question": True}))

    def _find(
        self, query: Query, order: list[tuple[str, int]] | None = None, limit: int = 0
    ) -> list[Trajectory]:
        """Return the trajectories that match a Mongo query."""
        fields = Trajectory.__struct_fields__
        found = self._trajectories.find(query, fields, sort=order, limit=limit, allow_disk_use=True)
        return [msgspec.convert(each, Trajectory) for each in found]

    def _versions(self, roots: Sequence[str], where: Query) -> dict[str, str]:
        """Return the indexed version of each archive below `roots` whose run matches `where`."""
        found = self._runs.find(_below(roots) | where, ["archive", "version"])
        return {run["archive"]: run["version"] for run in found}

    def _archives(self, roots: Sequence[str]) -> set[str]:
        """Return every archive with a document, also one whose indexing was cut short."""
        return {*self._trajectories.distinct("archive", _below(roots)), *self._versions(roots, {})}

    def _remove(self, archive: str) -> None:
        """Delete an archive's run and samples from the index."""
        self._runs.delete_one({"_id": archive})
        self._trajectories.delete_many({"archive": archive})


def refresh_index(url: str, written: Sequence[str]) -> tuple[str, ...]:
    """Index archives that Panoptes has written. They are safe by now, so trouble is a warning."""
    try:
        if roots := [each for each in written if list_archives(each, missing_ok=True)]:
            with open_index(url) as index:
                index.update(roots, quietly)
    except PanoptesError as error:
        return (f"The index was not updated, so run `panoptes evals index` later: {error}",)
    return ()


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
            yield Index(client.get_default_database("panoptes"))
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
    """Return the Mongo query for the archives at or below `roots`."""
    places: list[Query] = []
    for root in roots:
        separator = "/" if is_s3(root) else os.sep
        folder = re.escape(root.removesuffix(separator) + separator)
        places += [{"archive": root}, {"archive": {"$regex": f"^{folder}"}}]
    return {"$or": places} if places else {}


def _upsert(key: str, fields: object) -> ReplaceOne[dict[str, Any]]:
    """Return the write that stores a document under `key`, with the index's version."""
    return ReplaceOne({"_id": key}, _CURRENT | msgspec.to_builtins(fields), upsert=True)
