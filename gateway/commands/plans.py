"""`tierwise plans`."""

import time
from collections import defaultdict
from statistics import fmean
from typing import Annotated

import typer

from tierwise.gateway.autopilot.budget import spent_today_usd
from tierwise.gateway.autopilot.progress import OFF, RESTING, WAITING, TaskProgress, task_progress
from tierwise.gateway.commands.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    TaskOption,
    opened,
    print_json,
    print_table,
    require_task,
    say,
    usd,
)
from tierwise.gateway.moments import when
from tierwise.gateway.snapshot import read_plan, standing_state
from tierwise.gateway.store.base import Store
from tierwise.gateway.store.logs import RATINGS
from tierwise.gateway.store.plans import (
    PLAN_EVENTS,
    PLANS,
    PlanRecord,
    Standing,
    read_standings,
    reinstate,
    why_void,
)
from tierwise.policies.config import Config
from tierwise.policies.errors import InputError

app = typer.Typer(help="List each task's plan; show history, promote or roll back.")

TaskArgument = Annotated[str, typer.Argument(metavar="TASK", help="The task.")]
_WENT_LIVE = ("published", "promoted")
_FIGURES = [">Rows", ">Cost vs top", ">Drop at most", ">Made worse"]


@app.callback(invoke_without_command=True)
def _default(
    context: typer.Context,
    task: TaskOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    if context.invoked_subcommand is None:
        list_plans(task, config, as_json)
        return
    # Options that stand before the subcommand mean the same as after it.
    given = {"config": config, "as_json": as_json} | ({"task": task} if task else {})
    context.default_map = {context.invoked_subcommand: given}


@app.command("list")
def list_plans(
    task: TaskOption = None, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False
) -> None:
    """Each task's live plan, and where autopilot stands with it."""
    with opened(config) as (file, store):
        settings = file.config
        require_task(settings, task)
        standings, spent_usd = read_standings(store), spent_today_usd(store)
        progress = task_progress(store) if settings.audit and settings.audit.rate else {}
        ratings = defaultdict(list)
        for rating in RATINGS.records(store):
            ratings[rating.task].append(rating.score)
        listed, rows = [], []
        for name in [task] if task else settings.tasks:
            standing, scores = standings.get(name, Standing()), ratings[name]
            live, candidate = (
                PLANS.find(store, plan_id) if plan_id else None
                for plan_id in (standing.plan, standing.candidate)
            )
            if candidate and why_void(settings, candidate, standing):
                candidate = None
            state = standing_state(settings, name, standing, live)
            live = live if state == "certified" else None
            mean = fmean(scores) if scores else None
            held_by = _held_by(settings, name)
            listed.append(
                {
                    "task": name,
                    "state": state,
                    "held_by": held_by,
                    "plan": live,
                    "candidate": candidate,
                    "autopilot": _public(progress[name]) if name in progress else None,
                    "feedback": {"count": len(scores), "mean_score": mean},
                }
            )
            rows.append(
                [
                    name,
                    f"{state} ({held_by})" if held_by else state,
                    live.id if live else "-",
                    *_figures(live),
                    candidate.id if candidate else "-",
                    _describe(progress[name]) if name in progress else "-",
                    f"{mean:.2f} of {len(scores):,}" if scores else "-",
                ]
            )
    if as_json:
        print_json(listed)
        return
    print_table(["Task", "State", "Plan", *_FIGURES, "Candidate", "Autopilot", ">Feedback"], rows)
    if settings.audit:
        say(f"Audits today: {usd(spent_usd)} of {usd(settings.audit.budget_usd_per_day)}.")


@app.command()
def history(
    task: Annotated[str | None, typer.Argument(metavar="[TASK]", help="Only this task.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Every fit, promotion, rollback and drift alarm, oldest first."""
    with opened(config) as (file, store):
        records = {record.id: record for record in PLANS.records(store)}
        events = [event for event in PLAN_EVENTS.records(store) if task in (None, event.task)]
        if not events:  # a task that has left the config still has a history
            require_task(file.config, task)
    pairs = [(event, records.get(event.plan or "")) for event in events]
    if as_json:
        print_json(
            [{"time": e.time, "task": e.task, "event": e.kind, "plan": plan} for e, plan in pairs]
        )
        return
    rows = [
        [when(e.time), e.task, e.kind, e.plan, *_figures(plan), plan.source if plan else "-"]
        for e, plan in pairs
    ]
    print_table(["Time", "Task", "Event", "Plan", *_FIGURES, "Source"], rows)


@app.command()
def promote(
    task: TaskArgument, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False
) -> None:
    """Make live the plan that autopilot has proposed under `promote: manual`."""
    with opened(config) as (file, store):
        require_task(file.config, task)
        candidate = read_standings(store).get(task, Standing()).candidate
        if candidate is None:
            raise InputError(f'No plan is waiting for "{task}". `tierwise plans` shows candidates.')
        _make_live(file.config, store, candidate, "promoted", as_json)


@app.command()
def rollback(
    task: TaskArgument,
    to: Annotated[
        str | None,
        typer.Option(metavar="PLAN", help="A plan's id. Default: the one before the live plan."),
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Go back to an earlier certified plan, until the task's next refit."""
    with opened(config) as (file, store):
        require_task(file.config, task)
        record = PLANS.find(store, to.strip()) if to else _previous(file.config, store, task)
        if record is None or record.task != task:
            raise InputError(
                f'"{task}" has no plan {to}. `tierwise plans history {task}` lists its plans.'
            )
        if reason := why_void(file.config, record, Standing()):
            raise InputError(f"The plan {record.id} cannot go live: {reason}.")
        _make_live(file.config, store, record.id, "rolled_back", as_json)


def _previous(config: Config, store: Store, task: str) -> PlanRecord:
    standing = read_standings(store).get(task, Standing())
    events = PLAN_EVENTS.records(store)
    served = [e.plan for e in events if e.task == task and e.kind in _WENT_LIVE and e.plan]
    if standing.plan in served:
        served = served[: served.index(standing.plan)]
    earlier = [record for plan_id in served[::-1] if (record := PLANS.find(store, plan_id))]
    if not earlier:
        raise InputError(
            f'"{task}" has no earlier plan. To send its requests to the top tier, give it '
            "`shadow: true`."
        )
    # If all are void, the newest gets to say why.
    return next((r for r in earlier if not why_void(config, r, standing)), earlier[0])


def _make_live(config: Config, store: Store, plan_id: str, kind: str, as_json: bool) -> None:
    record = read_plan(store, plan_id).record  # which shows that its model is still there
    reinstate(store, config, record, kind, time.time())
    if as_json:
        print_json(record)
    else:
        say(f"{record.task}: the plan {record.id} is live. {record.summary.verdict}")


def _held_by(config: Config, task: str) -> str | None:
    """The setting, if any, that has the top tier answer whatever the plan says."""
    if config.top_tier_only:
        return "top_tier_only"
    return "shadow" if config.tasks[task].shadow else None


def _figures(record: PlanRecord | None) -> list[str]:
    if record is None:
        return ["-"] * len(_FIGURES)
    summary, certificate = record.summary, record.summary.certificate
    rows = f"{summary.training_rows + summary.calibration_rows:,}"
    if certificate is None:
        return [rows, "-", "-", "-"]
    bound, worse = f"{certificate.drop_bound:.3f}", f"{certificate.share_worse:.1%}"
    return [rows, f"{certificate.cost_ratio:.2f}", bound, worse]


def _public(state: TaskProgress) -> dict[str, object]:
    fields = ("phase", "audited_rows", "next_fit_at", "drift_statistic", "drift_alarm_at")
    return {field: getattr(state, field) for field in fields}


def _describe(state: TaskProgress) -> str:
    if state.phase in (OFF, RESTING):
        return state.phase
    if state.phase == WAITING:
        return "waiting for more conversations or budget"
    goal = f" of {state.next_fit_at:,}" if state.next_fit_at else ""
    drift = f", drift {state.drift_statistic:,.0f} of {state.drift_alarm_at:,.0f}"
    return f"{state.phase}, {state.audited_rows:,}{goal} rows{drift if state.live else ''}"
