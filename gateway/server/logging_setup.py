"""The server's log: JSON lines, or plain ones on a terminal, and never a prompt or a key.

Exceptions and other libraries quote the values that they were given. So an exception is logged as
its type and stack alone, and a library's message only where it is known to be safe.
"""

import json
import logging
import os
import sys
import traceback
from datetime import UTC, datetime


class LogFormatter(logging.Formatter):
    def __init__(self, *, readable: bool) -> None:
        super().__init__()
        self._readable = readable

    def format(self, record: logging.LogRecord) -> str:
        moment, message = datetime.fromtimestamp(record.created, UTC), _message(record)
        stack = _stack(record.exc_info[1]) if record.exc_info else []
        if self._readable:
            level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
            return "\n  ".join([f"{moment.astimezone():%H:%M:%S} {level}{message}", *stack])
        fields = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": message,
        }
        return json.dumps(fields | {"stack": stack} if stack else fields)


def set_up_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter(readable=sys.stderr.isatty()))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("tierwise").setLevel(logging.INFO)
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # any stranger can cause its warnings


def _message(record: logging.LogRecord) -> str:
    library = record.name.partition(".")[0]
    if library in ("tierwise", "__main__"):
        return record.getMessage()
    first_line = record.getMessage().partition("\n")[0]
    if library in ("uvicorn", "asyncio"):  # asyncio goes on to quote a callback's arguments
        return first_line.partition("(")[0].strip()
    if library == "py":  # "file:line: Category: text"
        return ": ".join(first_line.split(": ")[:2])
    return f"{library} reported a problem at {record.filename}:{record.lineno}."


def _stack(error: BaseException | None) -> list[str]:
    """Each exception of the chain, followed by its frames, innermost first."""
    lines, seen = [], set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        number = error.errno if isinstance(error, OSError) else None
        lines.append(type(error).__name__ + (f": {os.strerror(number)}" if number else ""))
        frames = list(traceback.walk_tb(error.__traceback__))[:-31:-1]
        lines += [f"{f.f_code.co_filename}:{line} in {f.f_code.co_name}" for f, line in frames]
        error = error.__cause__ or error.__context__
    return lines
