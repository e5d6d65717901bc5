"""Takes records from the request path, and gets each of them to the store once.

Five times a second, what has gathered in memory is sent to the store. Whatever the store has not
confirmed a moment later is written to the spool, and later records queue behind it there until the
spool is empty again. So no record stays in memory alone for much over half a second, and a healthy
gateway writes nothing twice. Sending again is harmless: the store passes over keys that it holds.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from tierwise.gateway.store.base import Record, Store
from tierwise.gateway.store.logs import Log
from tierwise.gateway.store.spool import Batch, Spool
from tierwise.gateway.wire import encode_json
from tierwise.policies.config import MEGABYTE
from tierwise.policies.errors import StoreError

T = TypeVar("T")

DROP_REASONS = ("spool_full", "memory_full", "expired", "shutdown")
MOST_BYTES_IN_MEMORY = 64 * MEGABYTE
_BATCH_BYTES = MEGABYTE // 2  # Redis serves nobody else while it writes a batch
_OUTSIZE_BYTES = MEGABYTE  # some servers never take so much at once, nor slow links in time
_RETRY_OUTSIZE_S = 30.0
_FLUSH_EVERY_S = 0.2
_CONFIRM_WITHIN_S = 0.25
_DELIVER_EVERY_S = 0.5
_LAST_DELIVERY_S = 2.0
_REPORT_EVERY_S = 10.0

logger = logging.getLogger(__name__)


class Journal:
    def __init__(
        self, store: Callable[[], Store], spool: Spool, spool_mb: Callable[[], float]
    ) -> None:
        self.spool = spool
        self.dropped: Counter[str] = Counter()  # records, by the reason
        self.bytes_in_memory = 0
        self.store_error: str | None = None  # why the last write failed
        self._store = store
        self._spool_mb = spool_mb
        self._filling: dict[str, Batch] = {}  # by log
        self._held: dict[Batch, None] = {}  # all that are only in memory, oldest first
        self._text_bytes = 0
        self._backlog = False
        self._retry_outsize_at = 0.0
        self._spool_failing = False
        self._sender: asyncio.Task[None] | None = None
        self._flushing = asyncio.Lock()
        self._disk = ThreadPoolExecutor(1, "spool")  # never queues behind calls to the store
        self._reported: Counter[str] = Counter()
        self._report_at = 0.0

    def add(self, log: Log[T], key: str, record: T) -> None:
        """Never waits and never fails."""
        data = encode_json(record)
        # Text has a bound of its own, or a few huge prompts would crowd out everyone's traces.
        held = self._text_bytes if log.holds_text else self.bytes_in_memory - self._text_bytes
        if held > MOST_BYTES_IN_MEMORY:
            self.dropped["memory_full"] += 1
            return
        if log.holds_text:
            self._text_bytes += len(data)
        batch = self._filling.get(log.name)
        if batch is None or batch.size > _BATCH_BYTES:
            batch = Batch(log.name, time.time() if log.holds_text else None, [])
            self._filling[log.name] = batch
            self._held[batch] = None
        batch.records.append((key, data))
        batch.size += len(data)
        self.bytes_in_memory += len(data)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_EVERY_S)
            await self.flush()

    async def deliver_spool(self) -> None:
        """Also delivers what other workers and earlier runs left."""
        while True:
            await self.empty_spool()
            await asyncio.sleep(_DELIVER_EVERY_S)

    async def flush(self) -> None:
        """Put everything added so far in the store or on disk, if either will take it."""
        async with self._flushing:
            batches = self._seal()
            if batches and not self._backlog:
                await asyncio.wait([self._send(batches)], timeout=_CONFIRM_WITHIN_S)
            if batches := [batch for batch in batches if batch in self._held]:
                await self._write_to_spool(batches)
            if batches := [batch for batch in batches if batch in self._held]:
                self._send(batches)
        if time.monotonic() >= self._report_at:
            self._report_drops()

    async def expire_text(self, before: float) -> None:
        for batch in self._seal():
            if batch.text_since is not None and batch.text_since < before:
                self._drop(batch, "expired")
        with suppress(StoreError):
            self.dropped["expired"] += await asyncio.to_thread(self.spool.expire_text, before)

    async def close(self) -> None:
        await self.flush()
        self._retry_outsize_at = 0.0
        with suppress(TimeoutError):  # this disk may not outlive the process
            async with asyncio.timeout(_LAST_DELIVERY_S):
                if self._sender:
                    await asyncio.wait([self._sender])
                await self._send(self._seal())
                await self.empty_spool()
        if self._sender:
            self._sender.cancel()
            await asyncio.wait([self._sender])
        for batch in self._seal():
            self._drop(batch, "shutdown")
        self._report_drops()
        self._disk.shutdown()
        self.spool.close()

    def _seal(self) -> list[Batch]:
        """The batches in memory. They take no more records, so threads may read them."""
        self._filling.clear()
        return list(self._held)

    def _send(self, batches: list[Batch]) -> asyncio.Task[None]:
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._write_to_store(batches))
        return self._sender

    async def _write_to_store(self, batches: list[Batch]) -> None:
        for batch in batches:
            if batch in self._held and not await self._append(batch.log, batch.records):
                return
            self._release(batch)

    async def _write_to_spool(self, batches: list[Batch]) -> None:
        if not (most_bytes := self._spool_mb() * MEGABYTE):
            return
        loop = asyncio.get_running_loop()
        try:
            refused = await loop.run_in_executor(self._disk, self.spool.write, batches, most_bytes)
        except StoreError as error:
            self._note_spool(error)
            return
        self._spool_failing, self._backlog = False, True
        for batch in batches:
            if batch not in refused:
                self._release(batch)
            elif self.store_error:
                self._drop(batch, "spool_full")

    async def empty_spool(self) -> None:
        """Two workers may both send a batch. That wastes a little, and needs no lock."""
        position = 0
        most_bytes = _OUTSIZE_BYTES if time.monotonic() < self._retry_outsize_at else math.inf
        try:
            while self.spool.exists and (
                found := await asyncio.to_thread(self.spool.next_after, position, most_bytes)
            ):
                position, log, records = found
                if await self._append(log, records):
                    with suppress(StoreError):  # a full disk must not hold up the batches behind
                        await asyncio.to_thread(self.spool.remove, position)
                elif sum(len(data) for _, data in records) > _OUTSIZE_BYTES:  # nor must this one
                    most_bytes = _OUTSIZE_BYTES
                    self._retry_outsize_at = time.monotonic() + _RETRY_OUTSIZE_S
                else:
                    return
        except StoreError as error:
            self._note_spool(error)
        self._backlog = False

    async def _append(self, log: str, records: list[Record]) -> bool:
        try:
            await asyncio.to_thread(self._store().append, log, records)
        except StoreError as error:
            if not self.store_error:
                logger.warning("%s Records will wait for it.", error)
            self.store_error = str(error)
            return False
        if self.store_error:
            logger.info("The store is taking records again.")
        self.store_error = None
        return True

    def _release(self, batch: Batch) -> None:
        if batch in self._held:
            del self._held[batch]
            self.bytes_in_memory -= batch.size
            if batch.text_since is not None:
                self._text_bytes -= batch.size

    def _drop(self, batch: Batch, reason: str) -> None:
        if batch in self._held:
            self.dropped[reason] += len(batch.records)
            self._release(batch)

    def _note_spool(self, error: StoreError) -> None:
        if not self._spool_failing:
            logger.warning("%s Records will wait in memory instead of the spool.", error)
        self._spool_failing = True

    def _report_drops(self) -> None:
        for reason, count in (self.dropped - self._reported).items():
            logger.error("Dropped %d records that could not be stored (%s).", count, reason)
            self._report_at = time.monotonic() + _REPORT_EVERY_S
        self._reported = self.dropped.copy()
