"""The `jaxdef` command. Commands import JAX only when they run, so that --help is quick."""

import _thread
import contextlib
import gc
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence

import tyro

from jaxdef.cli.buzz import buzz
from jaxdef.cli.demo import demo
from jaxdef.cli.detection import detection
from jaxdef.cli.evaluate import evaluate
from jaxdef.cli.guard import guard
from jaxdef.cli.predict import predict
from jaxdef.cli.repeats import join_repeated_lists
from jaxdef.cli.report import report
from jaxdef.cli.train import train
from jaxdef.core.errors import InputError
from jaxdef.core.text import printable_lines

COMMANDS = demo, train, evaluate, guard, predict, buzz, detection, report


@contextlib.contextmanager
def _repeating_lost_interrupts() -> Iterator[None]:
    """Python discards a Ctrl-C that lands in JAX's callback for garbage collection."""
    report_error = sys.unraisablehook

    def repeat(lost: "sys.UnraisableHookArgs") -> None:
        if lost.exc_type is KeyboardInterrupt:
            threading.Timer(0.1, _thread.interrupt_main).start()
        else:
            report_error(lost)

    sys.unraisablehook = repeat
    try:
        yield
    finally:
        sys.unraisablehook = report_error


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Imports and tracing make millions of lasting objects, which each collection would visit."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _describe(error: OSError) -> str:
    """It may come from the user's own model, and have no text."""
    if error.filename:
        return str(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    text = f": {error}" if str(error) else ""
    return f"{type(error).__name__}{text} (in {last.name}, {last.filename}, line {last.lineno})"


@_collecting_seldom()
@_repeating_lost_interrupts()
def main(arguments: Sequence[str] | None = None) -> None:
    commands = {command.__name__: command for command in COMMANDS}
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in commands:
        arguments = join_repeated_lists(commands[arguments[0]], arguments)
    try:
        tyro.extras.subcommand_cli_from_dict(
            commands,
            prog="jaxdef",
            description="Measure how well an image classifier's defense holds against attacks.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
    except InputError as error:
        sys.exit(f"jaxdef: {printable_lines(str(error))}")
    except OSError as error:
        sys.exit(f"jaxdef: {printable_lines(_describe(error))}")
    except MemoryError:
        sys.exit("jaxdef: out of memory; lower --batch-size, or use fewer or smaller images")
    except KeyboardInterrupt:
        print("jaxdef: interrupted; the same command resumes the run", file=sys.stderr)
        sys.exit(130)
