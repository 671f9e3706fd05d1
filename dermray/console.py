"""Messages and progress bars. They go to stderr, which leaves stdout to `--json`."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

# No markup: file names and labels are users' text, and may hold brackets.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_SECONDS_BETWEEN_LOG_LINES = 30


def say(message: str, style: str | None = None) -> None:
    console.print(printable(message), style=style)


def printable(text: str) -> str:
    """Without control codes, by which a file name or a label could steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """`counted(1200, "image")` is "1,200 images"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(
    title: str, total: float, unit: str | None = "images"
) -> Iterator[Callable[[float], None]]:
    """Show rate and time left, as a bar on a terminal and as occasional lines in a log.

    Yields a function to call with each amount of work done. Without a unit, only the share is told.
    """
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=120,
    )
    task = bar.add_task(title, total=total, status="")
    state = bar.tasks[0]
    last_line = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal last_line
        bar.advance(task, amount)
        status = f"{state.completed:,.0f} of {total:,.0f} {unit}"
        if unit is None:
            status = f"{state.percentage:.0f}%" if bar.disable else ""
        elif state.speed:
            status += f", {state.speed:,.1f} a second"
        bar.update(task, status=status)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            left = f", {duration(state.time_remaining)} left" if state.time_remaining else ""
            say(f"{title}: {status}{left}")

    with bar:
        yield advance
