"""`tierwise traces`."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from enum import StrEnum
from itertools import islice
from typing import Annotated, Any

import typer

from tierwise.gateway.commands.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    TaskOption,
    opened,
    print_json,
    print_table,
    say,
    usd,
)
from tierwise.gateway.config.loading import ConfigFile
from tierwise.gateway.jobs.grouping import group_untasked
from tierwise.gateway.moments import when
from tierwise.gateway.server.transcripts import TRANSCRIPTS
from tierwise.gateway.store.base import Entry, Store
from tierwise.gateway.store.logs import RATINGS, TEXT_LOGS, TRACES, Log, first_key_at
from tierwise.gateway.store.opening import open_spool
from tierwise.policies.errors import InputError, StoreError

_DELETE_BATCH = 2000
_LOGS: dict[str, Log[Any]] = {log.name: log for log in (TRACES, *TEXT_LOGS, TRANSCRIPTS, RATINGS)}
_DATE_FORMATS = ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"]

app = typer.Typer(no_args_is_help=True, help="List, export, delete or group the logged requests.")


class LogName(StrEnum):
    TRACES = "traces"
    FAILURES = "failures"
    AUDITS = "audits"
    FEEDBACK = "feedback"


@app.command("list")
def list_traces(
    task: TaskOption = None,
    tier: Annotated[str | None, typer.Option(help="Only those that this tier answered.")] = None,
    escalated: Annotated[
        bool, typer.Option("--escalated", help="Only those that tried several tiers.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, help="How many to show.")] = 20,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Show the newest traces."""
    with opened(config) as (file, store):
        since = TRACES.kept_since(file.config, time.time())
        wanted = (
            trace
            for trace in TRACES.records(store, since=since, newest_first=True)
            if task in (None, trace.task) and tier in (None, trace.tier)
            if not escalated or (trace.tier and len(trace.attempts) > 1)
        )
        traces = list(islice(wanted, limit))
    if as_json:
        print_json(traces)
    elif not traces:
        say("No traces match. They appear as `tierwise serve` answers requests.")
    else:
        rows = [
            [
                trace.id,
                when(trace.time),
                trace.task,
                " > ".join(attempt.tier for attempt in trace.attempts),
                trace.error or trace.tier or trace.kind,
                usd(trace.cost_usd),
            ]
            for trace in traces
        ]
        print_table(["Trace", "Time", "Task", "Path", "Result", ">Cost"], rows)


@app.command()
def export(
    log: Annotated[
        LogName, typer.Option(help="All but traces are outcome rows, with text.")
    ] = LogName.TRACES,
    task: TaskOption = None,
    since: Annotated[
        datetime | None, typer.Option(formats=_DATE_FORMATS, metavar="DATE", help="From then, UTC.")
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    _as_json: JsonOption = True,
) -> None:
    """Write a log to standard output as JSON Lines, oldest first."""
    chosen = _LOGS[log]
    with opened(config) as (file, store):
        start = max(_timestamp(since) if since else 0, chosen.kept_since(file.config, time.time()))
        first = first_key_at(start)
        sys.stdout.buffer.writelines(
            entry.data + b"\n" for entry in _entries(store, chosen, task) if entry.key >= first
        )


@app.command()
def delete(
    ids: Annotated[list[str] | None, typer.Argument(metavar="TRACE", help="Trace ids.")] = None,
    task: TaskOption = None,
    before: Annotated[
        datetime | None, typer.Option(formats=_DATE_FORMATS, metavar="DATE", help="Older, UTC.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every trace.")] = False,
    text_only: Annotated[
        bool, typer.Option("--text-only", help="Keep the traces; delete prompts and answers.")
    ] = False,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Delete traces, with the prompts, answers and feedback kept for them. Plans stay."""
    if bool(ids) + bool(task or before) + everything != 1:
        raise InputError("Say what to delete in one way: trace ids, --task and --before, or --all.")
    deleted = {}
    with opened(config) as (file, store):
        waiting = _deliver_spool(file, store)
        for log in (log for log in _LOGS.values() if log.holds_text or not text_only):
            keys = iter(ids) if ids else _keys(store, log, task, before)
            deleted[log.name] = 0
            while batch := list(islice(keys, _DELETE_BATCH)):
                deleted[log.name] += store.delete(log.name, batch)
    counts = ", ".join(f"{count} from {name}" for name, count in deleted.items())
    print_json({"deleted": deleted}) if as_json else say(f"Deleted {counts}.")
    if waiting:
        raise StoreError(
            f"The store would not take {waiting:,} of the spool's records, so they were not "
            "searched. Make room in the store, and run this command again."
        )


@app.command()
def groups(
    least: Annotated[int, typer.Option("--min", min=1, help="The smallest group to show.")] = 20,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Group the default task's traffic by system prompt, with a `match` rule for each group."""
    with opened(config) as (file, store):
        found = group_untasked(file.config, store, least, time.time())
    if as_json:
        print_json(found)
    elif not found:
        say(f"No system prompt has {least} or more requests in the default task.")
    else:
        say("tasks:")
        for group in found:
            say(f"  # {group.requests:,} requests, costing {usd(group.cost_usd)}")
            say(f"  {group.name}:\n    match: {group.match_as_yaml()}")


def _deliver_spool(file: ConfigFile, store: Store) -> int:
    """So that nothing deleted arrives from it afterwards. Returns how many records still wait."""
    import asyncio

    from tierwise.gateway.store.journal import Journal

    with closing(open_spool(file)) as spool:
        if not spool.exists:
            return 0
        journal = Journal(lambda: store, spool, lambda: file.config.limits.spool_mb)
        asyncio.run(journal.empty_spool())
        spool.erase_removed()
        return spool.totals()[0]


def _entries(store: Store, log: Log[Any], task: str | None) -> Iterator[Entry]:
    return (e for e in log.entries(store) if task is None or log.decode(e.data).task == task)


def _keys(store: Store, log: Log[Any], task: str | None, before: datetime | None) -> Iterator[str]:
    end = first_key_at(_timestamp(before)) if before else None
    return (entry.key for entry in _entries(store, log, task) if end is None or entry.key < end)


def _timestamp(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
