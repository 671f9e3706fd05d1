"""Shows the person who is waiting what the workers report."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from dermray.console import progress, say
from dermray.training.finishing.figures import figures_line
from dermray.training.job import Epoch, Event, Progress, Report


@contextmanager
def shown_events() -> Iterator[Report]:
    """Yields a function that prints lines and epochs, and keeps a bar for the current stage."""
    shown = Progress("", 0.0)
    advance: Callable[[float], None]

    def show(event: Event) -> None:
        nonlocal shown, advance
        if isinstance(event, Progress):
            if event.stage != shown.stage:
                bar.close()
                advance = bar.enter_context(progress(event.stage, 1, unit=None))
                shown = Progress(event.stage, 0.0)
            advance(event.share - shown.share)
            shown = event
        else:
            say(_epoch_line(event) if isinstance(event, Epoch) else event)

    with ExitStack() as bar:
        yield show


def _epoch_line(epoch: Epoch) -> str:
    return (
        f"Epoch {epoch.number}, {epoch.minutes:.1f} min: loss {epoch.training_loss:.3f}; "
        f"validation loss {epoch.validation_loss:.3f}, {figures_line(epoch.figures)}"
    )
