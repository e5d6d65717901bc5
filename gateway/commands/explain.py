"""`tierwise explain`."""

import sys
from typing import Annotated

import typer

from tierwise.gateway.commands.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    opened,
    print_json,
    require_task,
    say,
    usd,
)
from tierwise.gateway.explanation import explain_trace, forecast
from tierwise.gateway.moments import when
from tierwise.gateway.snapshot import Published, Snapshot
from tierwise.gateway.store.base import Store
from tierwise.gateway.store.logs import TRACE_ID, TRACES
from tierwise.policies.errors import InputError
from tierwise.policies.request import read_request


def run(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="TRACE-OR-PROMPT", help="A trace id, a prompt, or - to read standard input."
        ),
    ],
    system: Annotated[str | None, typer.Option(help="The prompt's system prompt.")] = None,
    task: Annotated[str | None, typer.Option(help="The task that the request names.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Say why a request went where it did, or where a prompt would go. Calls no model."""
    with opened(config) as (file, store):
        if TRACE_ID.fullmatch(trace_id := subject.strip().lower()):
            _explain_trace(store, trace_id, as_json)
            return
        require_task(file.config, task)
        snapshot = Snapshot(file, Published.read(store))
    turns = {"system": system, "user": sys.stdin.read() if subject == "-" else subject}
    messages = [
        {"role": role, "content": text.encode(errors="replace").decode()}
        for role, text in turns.items()
        if text is not None
    ]
    case = snapshot.placer.place(read_request(messages), task_name=task)
    expected = forecast(case, snapshot.plans[case.task_name].serving)
    print_json(expected) if as_json else say("\n".join(expected.steps))


def _explain_trace(store: Store, trace_id: str, as_json: bool) -> None:
    if (trace := TRACES.find(store, trace_id)) is None:
        raise InputError(f"There is no trace {trace_id} in {store.location}. See `traces list`.")
    steps = explain_trace(trace)
    if as_json:
        print_json({"trace": trace, "steps": steps})
        return
    say("\n".join([f"{when(trace.time)}, {trace.latency_ms:.0f} ms.", *steps]))
    say(f"It cost {usd(trace.cost_usd)}; the top tier would cost about {usd(trace.top_cost_usd)}.")
