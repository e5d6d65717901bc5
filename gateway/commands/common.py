"""The options and the output that all commands share."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from tierwise.gateway.config.loading import ConfigFile, load_config
from tierwise.gateway.store.base import Store
from tierwise.gateway.store.opening import open_store
from tierwise.policies.config import Config
from tierwise.policies.errors import InputError, suggest
from tierwise.policies.progress import Progress

DEFAULT_CONFIG = Path("config.yaml")

ConfigOption = Annotated[
    Path, typer.Option("--config", "-c", envvar="TIERWISE_CONFIG", help="The config file.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
TaskOption = Annotated[str | None, typer.Option("--task", help="Only this task.")]
RowFiles = Annotated[
    list[Path] | None,
    typer.Argument(help="Outcome rows, as JSON Lines. Default: the stored audits.", metavar="FILE"),
]


# Stored text must not be able to move the cursor or retitle the terminal.
_CONTROL_CHARACTERS = {
    code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
} | {ord("\r"): ""}


@contextmanager
def opened(path: Path, *, need_keys: bool = False) -> Iterator[tuple[ConfigFile, Store]]:
    file = load_config(path, need_keys=need_keys)
    with closing(open_store(file)) as store:
        yield file, store


def require_task(config: Config, task: str | None) -> None:
    if task is not None and task not in config.tasks:
        raise InputError(f'There is no task "{task}". {suggest(task, config.tasks)}')


def say(text: str = "") -> None:
    typer.echo(text.translate(_CONTROL_CHARACTERS))


def print_json(value: object) -> None:
    typer.echo(msgspec.json.format(msgspec.json.encode(value), indent=2).decode())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """A column whose name starts with ">" is aligned right. Cells are text, never markup."""
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Table

    table = Table(title=title or None, title_justify="left", box=SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        right = column.startswith(">")
        table.add_column(column.lstrip(">"), justify="right" if right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(str(cell).translate(_CONTROL_CHARACTERS) for cell in row))
    width = None if sys.stdout.isatty() else 240
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


@contextmanager
def progress_bar(subject: str) -> Iterator[Progress]:
    """A bar on a terminal; elsewhere, one line on standard error as each stage begins."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True, markup=False, highlight=False)
    label = bars.TextColumn("{task.description}", markup=False)
    columns = (label, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
    quiet = not console.is_terminal
    with bars.Progress(*columns, console=console, transient=True, disable=quiet) as bar:
        task = bar.add_task(subject, total=1.0)

        def report(stage: str, done: float) -> None:
            description = f"{subject}: {stage}"
            if quiet and description != bar.tasks[0].description:
                console.print(description)
            bar.update(task, description=description, completed=done)

        yield report


def usd(amount: float) -> str:
    sign, size = "-" if amount < 0 else "", abs(amount)
    return f"{sign}${size:,.2f}" if size >= 1 or not size else f"{sign}${size:.6f}"
