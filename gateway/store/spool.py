"""Where records wait on disk while the store cannot take them.

It is one SQLite file with a row per batch, so a killed process leaves no half-written batch, and
any worker or later run can deliver what another left.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tierwise.gateway.store.base import Record
from tierwise.gateway.store.database import Database

SPOOL_FORMAT = 1
_SETUP = """
CREATE TABLE IF NOT EXISTS batches (
    position INTEGER PRIMARY KEY AUTOINCREMENT, format INTEGER, log TEXT, text_since REAL,
    records INTEGER, data BLOB);
CREATE INDEX IF NOT EXISTS batches_with_text ON batches (text_since) WHERE text_since NOT NULL;
CREATE TABLE IF NOT EXISTS totals (one INTEGER PRIMARY KEY, records INTEGER, bytes INTEGER);
INSERT OR IGNORE INTO totals VALUES (1, 0, 0);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON batches BEGIN
    UPDATE totals SET records = records + new.records, bytes = bytes + length(new.data); END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON batches BEGIN
    UPDATE totals SET records = records - old.records, bytes = bytes - length(old.data); END;
"""
_RECORDS = msgspec.msgpack.Decoder(list[Record])


@dataclass(eq=False, slots=True)
class Batch:
    log: str
    text_since: float | None  # when its first record was made, if the log holds text
    records: list[Record]
    size: int = 0


class Spool:
    """Blocking and thread-safe. Any failure raises StoreError. The file is made on first write."""

    def __init__(self, path: Path) -> None:
        self._database = Database(path, _SETUP, shrinks=True)

    @property
    def exists(self) -> bool:
        return os.path.exists(self._database.path)  # noqa: PTH110 - Path.exists can raise

    def write(self, batches: Sequence[Batch], most_bytes: float) -> list[Batch]:
        """Returns the batches for which there was no room."""
        refused = []
        with self._database.using(write=True) as db:
            (used,) = db.execute("SELECT bytes FROM totals").fetchone()
            for batch in batches:
                data = msgspec.msgpack.encode(batch.records)
                if used + len(data) > most_bytes:
                    refused.append(batch)
                    continue
                used += len(data)
                row = (SPOOL_FORMAT, batch.log, batch.text_since, len(batch.records), data)
                db.execute("INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?)", row)
        return refused

    def next_after(self, position: int, most_bytes: float) -> tuple[int, str, list[Record]] | None:
        """The position, log and records of the next batch that is no larger than this."""
        with self._database.using() as db:
            row = db.execute(
                "SELECT position, log, data FROM batches WHERE position > ? AND format = ? "
                "AND length(data) <= ? ORDER BY position LIMIT 1",
                (position, SPOOL_FORMAT, most_bytes),
            ).fetchone()
        return (row[0], row[1], _RECORDS.decode(row[2])) if row else None

    def remove(self, position: int) -> None:
        with self._database.using(write=True) as db:
            db.execute("DELETE FROM batches WHERE position = ?", (position,))

    def expire_text(self, before: float) -> int:
        """The number of records that expired. Also erases what has been delivered."""
        if not self.exists:
            return 0
        with self._database.using(write=True) as db:
            query = "SELECT total(records) FROM batches WHERE text_since < ?"
            (expired,) = db.execute(query, (before,)).fetchone()
            db.execute("DELETE FROM batches WHERE text_since < ?", (before,))
        self.erase_removed()
        return int(expired)

    def erase_removed(self) -> None:
        self._database.erase_deleted()

    def totals(self) -> tuple[int, int]:
        """The records waiting, and their bytes."""
        if not self.exists:
            return 0, 0
        with self._database.using() as db:
            records, size = db.execute("SELECT records, bytes FROM totals").fetchone()
        return records, size

    def close(self) -> None:
        self._database.close()
