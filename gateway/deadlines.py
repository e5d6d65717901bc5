"""Time limits that share one timer.

Nearly every limit is withdrawn long before it is due. `asyncio.timeout` would start and stop a
timer for each, which comes to a tenth of a request's CPU.
"""

import asyncio
from math import inf
from time import monotonic

_LEAST_GAP_S = 0.02  # between two looks at all the limits, however many fall due


class Deadline:
    """As a context manager, it raises TimeoutError in its block once `due_at` has passed."""

    _error: Exception | None = None

    def __init__(self, timer: "SharedTimer", due_at: float = inf) -> None:
        self.due_at = due_at
        self._timer = timer

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task, self._cancelling = task, task.cancelling()
        self._timer.keep(self)

    def __exit__(self, kind: type[BaseException] | None, _error: object, _trace: object) -> None:
        self._timer.kept.discard(self)
        # A cancellation from elsewhere, such as an outer limit's, goes on its way.
        if (
            self._error
            and self._task.uncancel() <= self._cancelling
            and kind is asyncio.CancelledError
        ):
            raise self._take_error() from None

    def fall_due(self, now: float) -> None:
        """Must interrupt the block, or put `due_at` off."""
        self.interrupt(TimeoutError())

    def interrupt(self, error: Exception) -> None:
        """Raise the error in the block, which is waiting for something."""
        self.due_at = inf
        if self._error is None:
            self._error = error
            self._task.cancel()

    def _take_error(self) -> Exception:
        """Kept here, it would form a cycle with its traceback."""
        error, self._error = self._error, None
        assert error
        return error


class SharedTimer:
    def __init__(self) -> None:
        self.kept: set[Deadline] = set()
        self._rings_at = inf
        self._handle: asyncio.TimerHandle | None = None

    def keep(self, deadline: Deadline) -> None:
        """Call it again if the deadline is brought forward."""
        self.kept.add(deadline)
        if deadline.due_at < self._rings_at:
            self._ring_at(deadline.due_at)

    def _ring_at(self, time: float) -> None:
        if self._handle:
            self._handle.cancel()
        self._rings_at = time
        self._handle = asyncio.get_running_loop().call_later(time - monotonic(), self._ring)

    def _ring(self) -> None:
        now, self._rings_at = monotonic(), inf
        for deadline in [kept for kept in self.kept if kept.due_at <= now]:
            deadline.fall_due(now)
        if (soonest := min((kept.due_at for kept in self.kept), default=inf)) < inf:
            self._ring_at(max(soonest, now + _LEAST_GAP_S))
