"""Progress on standard error: a bar on a terminal, occasional lines in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from jaxdef.core.output.text import printable, printable_lines

SECONDS_BETWEEN_LINES = 20
_console: ContextVar[Console | None] = ContextVar("console", default=None)
_said: ContextVar[set[str]] = ContextVar("said")
_display: ContextVar[Callable[[float | None], None] | None] = ContextVar("display", default=None)


@contextlib.contextmanager
def show_progress() -> Iterator[None]:
    """Report the progress of training and attacks inside a `with` block. Elsewhere they are silent.

    It goes to standard error: as a bar on a terminal, and otherwise as a line every 20 seconds.
    An attack's shows the images that it has broken so far, and an estimate of the time left.

    Returns:
        A context manager.

    Example:
        >>> with jaxdef.show_progress():
        ...     found = jaxdef.craft(jaxdef.attacks.FGSM(), model, images, labels, jaxdef.Linf(0.1))
        >>> found.shape
        (16, 28, 28, 1)
    """
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    console_token, said_token = _console.set(console), _said.set(set())
    try:
        yield
    finally:
        _console.reset(console_token)
        _said.reset(said_token)


def current_console() -> Console | None:
    """Where progress goes, if inside `show_progress`."""
    return _console.get()


def say(line: str) -> None:
    """Print a line on standard error, if inside `show_progress`."""
    console = _console.get()
    if console:
        console.print(printable_lines(line))


def say_once(line: str) -> None:
    """As `say`, unless this line has been said within the same `show_progress`."""
    said = _said.get(set())
    if line not in said:
        said.add(line)
        say(line)


@contextlib.contextmanager
def feeding_one_display(report: Callable[[float | None], None]) -> Iterator[None]:
    """Within the block, loops show no progress themselves, and `report` the share that is done."""
    token = _display.set(report)
    try:
        yield
    finally:
        _display.reset(token)


@contextlib.contextmanager
def progress(name: str, total: float, *, minor: bool = False) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with the amount done so far.

    A `minor` loop says nothing about how far a whole run has come, and reports None to its display.
    """
    if report := _display.get():
        report(None)
        yield lambda done: report(None if minor else done / total)
        return

    console = _console.get()
    if console and console.is_terminal:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(escape(printable(name)), total=total)
            yield lambda done: bar.update(task, completed=done)
        return

    started = last_line = time.monotonic()

    def log(done: float) -> None:
        nonlocal last_line
        now = time.monotonic()
        if done and now - last_line > SECONDS_BETWEEN_LINES:
            last_line = now
            left = (now - started) * (total - done) / done
            say(f"  {name}: {done / total:.0%}, about {left:.0f} s left")

    yield log
