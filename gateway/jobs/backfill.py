"""Replays the stored audits' prompts on new and changed tiers, so that those can be certified.

The audits were drawn at random, and stay so: each one is replayed, and one that gets no answer
counts as the worst case. The answers are stored, so no prompt is paid for or tried twice.
"""

import asyncio
import time
from collections.abc import Iterator
from random import Random

from msgspec import Struct
from msgspec.structs import replace

from tierwise.gateway.autopilot.findings import cost_trace
from tierwise.gateway.autopilot.survey import Survey
from tierwise.gateway.config.loading import ConfigFile, load_config
from tierwise.gateway.dialects.chat import CHAT
from tierwise.gateway.examples import MOST_STORED_ROWS
from tierwise.gateway.store.base import Store
from tierwise.gateway.store.logs import AUDITS, TRACES, first_key_at
from tierwise.gateway.store.plans import Standing, read_standings
from tierwise.gateway.upstreams.models import Models
from tierwise.policies.config import Config
from tierwise.policies.errors import UpstreamError
from tierwise.policies.graders import live_grader
from tierwise.policies.progress import Progress
from tierwise.policies.replay import Example
from tierwise.policies.reuse import Reuse
from tierwise.policies.rows import Row

_AT_ONCE = 4
_OUTAGE_ROWS = 4  # this many failures in a row are the server's fault, not the prompts'


class Backfill(Struct):
    rows: int = 0
    tiers: list[str] = []
    cost_usd: float = 0.0
    unanswered: int = 0


class _Gap(Struct):
    key: str
    stored: Row
    example: Example
    tiers: set[str]


def backfill(file: ConfigFile, store: Store, task: str, progress: Progress) -> Backfill:
    """Raises UpstreamError if a tier is down. What was answered by then is kept."""
    if next(_gaps(file.config, store, task), None) is None:
        return Backfill()
    config = load_config(file.path).config  # only now are the providers' keys needed
    gaps = list(_gaps(config, store, task))
    Random(0).shuffle(gaps)  # or the turns of one conversation that fails would look like an outage
    return asyncio.run(_fill(config, store, gaps, progress))


def _gaps(config: Config, store: Store, task: str) -> Iterator[_Gap]:
    drifted_at = read_standings(store).get(task, Standing()).drifted_at
    oldest = first_key_at(max(AUDITS.kept_since(config, time.time()), drifted_at))
    reuse, seen = Reuse(config), 0
    for entry in AUDITS.entries(store, newest_first=True):
        if entry.key < oldest or (row := AUDITS.decode(entry.data)).task != task:
            continue
        if (example := reuse.example(row)) and live_grader(example.case):
            if tiers := reuse.unasked(example):
                yield _Gap(entry.key, row, example, tiers)
            if (seen := seen + 1) == MOST_STORED_ROWS:
                return


async def _fill(config: Config, store: Store, gaps: list[_Gap], progress: Progress) -> Backfill:
    names = set[str]().union(*(gap.tiers for gap in gaps))
    result = Backfill(tiers=sorted(names, key=config.rank.__getitem__))
    models, waiting = Models(), iter(gaps)
    failed: list[tuple[_Gap, Survey]] = []
    in_a_row = 0

    async def work() -> None:
        nonlocal in_a_row
        for gap in waiting:
            progress(f"replaying audits on {', '.join(result.tiers)}", result.rows / len(gaps))
            survey = await _ask(models, gap)
            result.rows += 1
            result.cost_usd += survey.cost_usd
            _record_cost(store, survey)
            in_a_row = in_a_row + 1 if survey.failures else 0
            if not survey.failures:
                _store(store, gap, survey)
                continue
            failed.append((gap, survey))
            if in_a_row >= min(_OUTAGE_ROWS, len(gaps)):
                tier, error = next(iter(survey.failures.items()))
                raise UpstreamError(
                    f'The replay stopped at the tier "{tier}": {str(error).rstrip(".")}. Nothing '
                    "was published. Run `tierwise check`, then this command again to go on."
                )

    workers = [asyncio.create_task(work()) for _ in range(_AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
        await models.close()
    for gap, survey in failed:
        _store(store, gap, survey)
    result.unanswered = len(failed)
    return result


async def _ask(models: Models, gap: _Gap) -> Survey:
    example, row, top = gap.example, gap.stored, gap.example.case.top
    tiers = [tier for tier in example.case.tiers if tier.name in gap.tiers]
    inbound = CHAT.compose(
        row.messages,
        tools=row.tools,
        tool_choice=row.tool_choice,
        parallel_tool_calls=row.parallel_tool_calls,
        response_format=row.response_format,
        max_tokens=row.max_tokens,
    )
    survey = Survey(models, example.config, inbound, replace(example.case, tiers=[*tiers, top]))
    if top.name in example.answers:  # without it the row is the worst case already
        survey.answers[top.name] = example.answers[top.name]
        await survey.run(live_grader(example.case) or "")
    if survey.grader_error:
        raise survey.grader_error
    return survey


def _store(store: Store, gap: _Gap, survey: Survey) -> None:
    example, config, note = gap.example, gap.example.config, gap.stored.audit
    assert note, "only an audit records which tiers it asked"
    new = survey.row()
    outcomes = {
        name: replace(outcome, score=example.scores.get(name))
        for name, outcome in example.row.outcomes.items()
    }
    outcomes |= {name: outcome for name, outcome in new.outcomes.items() if name in gap.tiers}
    asked = {t.name: config.tier_identity(t) for t in example.case.tiers if not t.student}
    # With no plan named, the watch for drift does not count this audit a second time.
    note = replace(note, tiers=asked, plan="")
    if store.delete(AUDITS.name, [gap.key]):  # or else it was erased meanwhile, and stays so
        row = replace(gap.stored, outcomes=outcomes, grader=new.grader, audit=note)
        AUDITS.append(store, gap.key, row)


def _record_cost(store: Store, survey: Survey) -> None:
    """Savings are reported net of audits, and so of their replay."""
    trace = cost_trace(survey, "", time.time())
    TRACES.append(store, trace.id, trace)
