"""One display for a whole run of attacks: what is running, the breaks so far, and the time left.

    with whole_run(size=2 * len(images)):
        with part("pgd", len(images)):
            ...

Inside it, the loops that call `progress` feed this display, and show no bar of their own. Outside
`show_progress`, all of these functions do nothing.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from jaxdef.core.output.forecast import Forecast
from jaxdef.core.output.progress import (
    SECONDS_BETWEEN_LINES,
    current_console,
    feeding_one_display,
    say,
)
from jaxdef.core.output.text import printable

_forecast: ContextVar[Forecast | None] = ContextVar("forecast", default=None)


@contextlib.contextmanager
def _display(forecast: Forecast) -> Iterator[Callable[[], None]]:
    """Show a bar on a terminal, or else occasional lines. Yield a function that updates them."""
    console, began = current_console(), time.monotonic()
    if console and console.is_terminal:
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        with Progress(
            *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()
        ) as bar:
            task = bar.add_task("", total=None)

            def redraw() -> None:
                now = time.monotonic()
                bar.update(task, description=printable(forecast.text(now)))
                if (left := forecast.seconds_left(now)) is not None:
                    # The extra second keeps rich from stopping the clock of a complete task.
                    bar.update(task, completed=now - began, total=now - began + left + 1)

            yield redraw
        return

    last_line = began

    def log() -> None:
        nonlocal last_line
        now = time.monotonic()
        if now - last_line > SECONDS_BETWEEN_LINES and forecast.images:
            last_line = now
            say(f"  {forecast.text(now)}")

    yield log


@contextlib.contextmanager
def whole_run(size: float) -> Iterator[None]:
    """Show one display for parts whose sizes add up to `size`."""
    if current_console() is None:
        yield
        return
    forecast = Forecast(size)
    with _display(forecast) as update:

        def report(share_done: float | None) -> None:
            if share_done is not None and not forecast.is_side_work:
                forecast.report(share_done, time.monotonic())
            update()

        token = _forecast.set(forecast)
        try:
            with feeding_one_display(report):
                yield
        finally:
            _forecast.reset(token)


@contextlib.contextmanager
def part(name: str, size: float) -> Iterator[None]:
    """One attack on `size` images, within `whole_run`."""
    if forecast := _forecast.get():
        forecast.begin_part(name, size, time.monotonic())
    yield
    if forecast:
        forecast.end_part(time.monotonic())


@contextlib.contextmanager
def attacking(images: int) -> Iterator[None]:
    """An attack on this many breakable images. Outside `whole_run`, it is a run of its own."""
    with contextlib.ExitStack() as stack:
        if _forecast.get() is None:
            stack.enter_context(whole_run(images))
            stack.enter_context(part("", images))
        if forecast := _counting():
            forecast.images, forecast.broken = images, 0
        yield


def _counting() -> Forecast | None:
    """The forecast, unless side work is running, whose passes and breaks are not the run's."""
    forecast = _forecast.get()
    return None if forecast is None or forecast.is_side_work else forecast


def expect(work: float, later_work: float) -> None:
    """Give the work of the pass that comes next, and of all those after it, in any one unit."""
    if forecast := _counting():
        forecast.expect(work, later_work)


def now_running(name: str) -> None:
    """Name the pass that is beginning."""
    if forecast := _counting():
        forecast.begin_pass(name)


def add_breaks(count: int) -> None:
    """Count successes that a search has seen, until `set_unbroken` gives the judge's count."""
    if forecast := _counting():
        forecast.broken = min(forecast.broken + count, forecast.images)


def set_unbroken(count: int) -> None:
    if forecast := _counting():
        forecast.broken = max(forecast.images - count, 0)


@contextlib.contextmanager
def aside(name: str) -> Iterator[None]:
    """Work that checks or accompanies the figure. Its own searches are not counted."""
    forecast = _counting()
    if forecast:
        forecast.activity, forecast.is_side_work = name, True
    try:
        yield
    finally:
        if forecast:
            forecast.is_side_work = False
