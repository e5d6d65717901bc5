"""Times as people read them."""

from datetime import UTC, datetime


def when(time: float, pattern: str = "%Y-%m-%d %H:%M:%SZ") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(pattern)
