"""What a running gateway holds, and the background work that keeps it current."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tierwise.gateway.config.loading import ConfigFile, load_config
from tierwise.gateway.server.access import require_keys
from tierwise.gateway.server.known_plans import KnownPlans
from tierwise.gateway.server.transcripts import TRANSCRIPTS
from tierwise.gateway.snapshot import Published, Snapshot
from tierwise.gateway.store.journal import Journal
from tierwise.gateway.store.logs import DAY_S, RATINGS, TEXT_LOGS, TRACES
from tierwise.gateway.store.opening import open_spool, open_store
from tierwise.gateway.store.plans import read_standings
from tierwise.gateway.upstreams.models import Models
from tierwise.policies.errors import StoreError, TierwiseError

_CONFIG_POLL_S = 0.2
_PLAN_POLL_S = 0.5
_EXPIRE_EVERY_S = 60.0
_FIRST_REPLY_S = 0.5
_THREADS = 48  # made as needed; three times as many as a frozen Redis can hold

logger = logging.getLogger(__name__)


class Runtime:
    """`snapshot` and `store` are replaced whole, so read each once per piece of work."""

    models: Models  # needs the event loop, so `start` makes it

    def __init__(self, file: ConfigFile, host: str) -> None:
        require_keys(file, host)
        self.host = host
        self.store = open_store(file)
        self.snapshot = Snapshot(file, Published({}, {}))
        self.journal = Journal(
            lambda: self.store, open_spool(file), lambda: self.snapshot.config.limits.spool_mb
        )
        self.config_error: str | None = None  # why the saved config is not the running one
        self.store_error: str | None = None
        self._loaded = _stamps(file)
        self._known = KnownPlans(file, self.store.location)
        self._stored: Published | None = None  # as the store last gave them

    async def start(self) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        self.models = Models()
        with suppress(TierwiseError):
            recalled = await asyncio.to_thread(self._known.recall)
            await self._replace(lambda now: Snapshot(now.file, recalled))
        try:
            # A local file is worth waiting for: it holds the only copy of the plans.
            async with asyncio.timeout(_FIRST_REPLY_S if self.snapshot.config.store else None):
                await asyncio.to_thread(read_standings, self.store)
        except TimeoutError:
            self._note_store(f"The store at {self.store.location} is not answering.")
        except StoreError as error:
            self._note_store(str(error))
        else:
            await self._read_plans()

    async def stop(self) -> None:
        await self.journal.close()
        await self.models.close()
        self.store.close()

    async def follow_config(self) -> None:
        seen = self._loaded
        while True:
            await asyncio.sleep(_CONFIG_POLL_S)
            previous, seen = seen, _stamps(self.snapshot.file)
            # A file must hold still first: half of a save can be valid, and lack its floors.
            if seen != self._loaded and seen == previous:
                self._loaded = seen
                await self._reload()

    async def follow_plans(self) -> None:
        while True:
            await asyncio.sleep(_PLAN_POLL_S)
            await self._read_plans()

    async def expire_records(self) -> None:
        while True:
            config, now = self.snapshot.config, time.time()
            await self.journal.expire_text(now - config.keep_text_days * DAY_S)
            with suppress(StoreError):  # `follow_plans` reports an unreachable store
                for log in (*TEXT_LOGS, TRANSCRIPTS, TRACES, RATINGS):
                    if before := log.kept_since(config, now):
                        await asyncio.to_thread(log.expire, self.store, before)
                await asyncio.to_thread(self.store.erase_expired)
            await asyncio.sleep(min(_EXPIRE_EVERY_S, max(config.keep_text_days * 8640, 0.5)))

    async def _reload(self) -> None:
        old = self.snapshot.file
        try:
            file = await asyncio.to_thread(load_config, old.path)
            require_keys(file, self.host)
            store = self.store if file.config.store == old.config.store else open_store(file)
            await self._replace(lambda now: Snapshot(file, now.published))
        except TierwiseError as error:
            self.config_error = str(error)
            logger.error("The edit was not applied; the old config is still running.\n%s", error)
            return
        if store is not self.store:
            self.store, store = store, self.store
            if store.location != self.store.location:
                self._known, self._stored = KnownPlans(file, self.store.location), None
            await asyncio.to_thread(store.close)
        self.config_error = None
        logger.info("Loaded %s, version %s.", file.path, file.config.version)

    async def _read_plans(self) -> None:
        store, known = self.store, self._known
        try:
            stored = await asyncio.to_thread(Published.read, store, self._stored)
            if stored is not self._stored and store is self.store:
                published = await asyncio.to_thread(known.learn, stored)
                if published != self.snapshot.published:
                    await self._replace(lambda now: Snapshot(now.file, published))
                self._stored = stored
        except TierwiseError as error:
            self._note_store(str(error))
        else:
            self._note_store(None)

    def _note_store(self, error: str | None) -> None:
        if error and not self.store_error:
            logger.warning("%s Serving goes on with the plans last known.", error)
        elif self.store_error and not error:
            logger.info("The store is answering again.")
        self.store_error = error

    async def _replace(self, build: Callable[[Snapshot], Snapshot]) -> None:
        """Build off the event loop, again if the other follower got there first."""
        while True:
            current = self.snapshot
            built = await asyncio.to_thread(build, current)
            if self.snapshot is current:
                self.snapshot = built
                return


def _stamps(file: ConfigFile) -> list[tuple[int, int, int] | None]:
    return [_stamp(path) for path in (file.path, *file.code_files)]


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
