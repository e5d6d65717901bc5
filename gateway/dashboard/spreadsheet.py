"""Search results as CSV, in which no text can become a formula."""

import csv
import io
import re

from tierwise.gateway.dashboard.search import Found
from tierwise.gateway.dashboard.transcript import excerpt
from tierwise.gateway.moments import when

_COLUMNS = (
    *("trace", "time", "task", "plan", "tier", "path", "reasons", "status", "error"),
    *("cost_usd", "top_cost_usd", "latency_ms", "prompt"),
)
# Where the list separator is a semicolon, a spreadsheet starts a new cell after each one.
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def as_text(cell: str) -> str:
    return _FORMULA_START.sub(r"\1'", cell)


def to_csv(found: Found, *, header: bool) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    if header:
        writer.writerow(_COLUMNS)
    for trace, row in found.hits:
        path = " > ".join(attempt.tier for attempt in trace.attempts)
        reasons = " > ".join([trace.routed_by, *(attempt.reason for attempt in trace.attempts)])
        cells = (
            *(trace.id, when(trace.time), trace.task, trace.plan, trace.tier or "", path, reasons),
            *(trace.status, trace.error or "", trace.cost_usd, trace.top_cost_usd),
            *(trace.latency_ms, excerpt(row) if row else ""),
        )
        writer.writerow([as_text(cell) if isinstance(cell, str) else cell for cell in cells])
    # Excel reads UTF-8 only after a byte order mark.
    return text.getvalue().encode("utf-8-sig" if header else "utf-8")
