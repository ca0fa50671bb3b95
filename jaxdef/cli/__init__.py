"""The `jaxdef` command.

Each subcommand is a function in a module of its name, whose arguments are groups of flags; see
`flags.py`. This module parses the command line, and turns expected errors into one-line messages.

The commands import JAX only inside their functions. That keeps `--help` quick, and lets
`--distributed` join its cluster before JAX starts.
"""

import _thread
import atexit
import contextlib
import os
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
from jaxdef.cli.protect import protect
from jaxdef.cli.repeated_flags import join_repeated_lists
from jaxdef.cli.report import report
from jaxdef.cli.train import train
from jaxdef.core.errors import InputError
from jaxdef.core.output.text import printable_lines
from jaxdef.core.runtime.garbage import collecting_less_often, skip_last_collections

COMMANDS = demo, train, evaluate, guard, protect, predict, buzz, detection, report


@contextlib.contextmanager
def _repeating_lost_interrupts() -> Iterator[None]:
    """Send a Ctrl-C again if Python discards it, as it does inside JAX's garbage collector hook."""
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


def _describe(error: OSError) -> str:
    """The error's text. If it names no file, as from a user's model, add where it was raised."""
    if error.filename:
        return str(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    text = f": {error}" if str(error) else ""
    return f"{type(error).__name__}{text} (in {last.name}, {last.filename}, line {last.lineno})"


def _exit_past_compiling(status: int) -> None:
    """End the process now if a program is being compiled ahead, since Python would wait for it."""
    threads = sys.modules.get("jaxdef.core.runtime.threads")  # Importing it would import JAX.
    if threads and threads.is_rehearsing():
        atexit._run_exitfuncs()
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)


@collecting_less_often()
@_repeating_lost_interrupts()
def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that `arguments` name; by default, those of the command line."""
    commands = {command.__name__: command for command in COMMANDS}
    owns_process = arguments is None
    if arguments is None:
        arguments = sys.argv[1:]
        atexit.register(skip_last_collections)
        # JAX would otherwise take three quarters of a GPU at once, and leave little for PyTorch.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if arguments and arguments[0] in commands:
        arguments = join_repeated_lists(commands[arguments[0]], arguments)
    try:
        tyro.extras.subcommand_cli_from_dict(
            commands,
            prog="jaxdef",
            description="Measure how well an image classifier's defense holds against attacks.",
            args=arguments,
            # No --no-FLAG for each switch, and --seed in place of --run.seed.
            config=(tyro.conf.FlagCreatePairsOff, tyro.conf.OmitArgPrefixes),
        )
    except InputError as error:
        sys.exit(f"jaxdef: {printable_lines(str(error))}")
    except OSError as error:
        sys.exit(f"jaxdef: {printable_lines(_describe(error))}")
    except MemoryError:
        sys.exit("jaxdef: out of memory; lower --batch-size, or use fewer or smaller images")
    except KeyboardInterrupt:
        print("jaxdef: interrupted; the same command resumes the run", file=sys.stderr)
        if owns_process:
            _exit_past_compiling(130)
        sys.exit(130)
