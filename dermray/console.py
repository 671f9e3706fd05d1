"""Messages and progress bars.

Messages are records of the logger "dermray". Until a program configures logging, they are shown on
stderr, which leaves stdout to `--json`.
"""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

# No markup: file names and labels are users' text, and may hold brackets.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

logger = logging.getLogger("dermray")

_SECONDS_BETWEEN_LOG_LINES = 30


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(record.getMessage(), style="yellow" if record.levelno > logging.INFO else "")


_terminal = _Terminal()


def say(message: str) -> None:
    """Report progress or a summary. `--quiet` hides it."""
    _report(logging.INFO, message)


def warn(message: str) -> None:
    """Report what the user must know even under `--quiet`, such as input that was left out."""
    _report(logging.WARNING, message)


def heading(title: str) -> None:
    if _is_shown_on_terminal(logging.INFO):
        console.rule(title)
    else:
        say(title)


@contextmanager
def messages_on_terminal(level: int) -> Iterator[None]:
    """Show messages of this level and above, whatever a library has done to the root logger."""
    before = logger.level, logger.propagate, logger.handlers
    logger.setLevel(level)
    logger.propagate, logger.handlers = False, [_terminal]
    try:
        yield
    finally:
        logger.setLevel(before[0])
        logger.propagate, logger.handlers = before[1:]


def _report(level: int, message: str) -> None:
    if logger.hasHandlers():
        logger.log(level, printable(message), stacklevel=3)
    elif _is_shown_on_terminal(level):
        _terminal.handle(logging.makeLogRecord({"msg": printable(message), "levelno": level}))


def _is_shown_on_terminal(level: int) -> bool:
    is_wanted = level >= logger.level and level > logger.manager.disable
    return is_wanted and (_terminal in logger.handlers or not logger.hasHandlers())


def printable(text: str) -> str:
    """Without control codes, by which a file name or a label could steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """`counted(1200, "image")` is "1,200 images"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(names: Iterable[str], most: int = 30) -> str:
    """The names with commas between them, cut short where there are many."""
    names = list(names)
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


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
        disable=not (console.is_terminal and _is_shown_on_terminal(logging.INFO)),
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
