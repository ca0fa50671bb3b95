"""The `jaxdef` command. Commands import JAX only when they run, so that --help is quick."""

import sys
from collections.abc import Sequence

import tyro

from jaxdef.cli.buzz import buzz
from jaxdef.cli.demo import demo
from jaxdef.cli.detection import detection
from jaxdef.cli.evaluate import evaluate
from jaxdef.cli.predict import predict
from jaxdef.cli.report import report
from jaxdef.cli.train import train
from jaxdef.core.errors import InputError

COMMANDS = demo, train, evaluate, predict, buzz, detection, report


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        tyro.extras.subcommand_cli_from_dict(
            {command.__name__: command for command in COMMANDS},
            prog="jaxdef",
            description="Measure how well an image classifier's defense holds against attacks.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
    except (InputError, OSError) as error:
        sys.exit(f"jaxdef: {error}")
    except KeyboardInterrupt:
        print("jaxdef: interrupted; the same command resumes the run", file=sys.stderr)
        sys.exit(130)
