"""`jaxdef predict`: print a model's verdict on each image file."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import tyro

from jaxdef.cli.flags import NormaliseFlag
from jaxdef.cli.normalise import parse_normalisation
from jaxdef.cli.settings import check_seed
from jaxdef.core.errors import InputError
from jaxdef.core.output.text import printable


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags(NormaliseFlag):
    """The model that gives the verdicts."""

    # A checkpoint folder, a run of train, guard, protect or detection, file.py:function, timm:NAME,
    # hf:NAME, such a model's folder, FILE.onnx or FILE.keras.
    model: str
    # If --model guards a model of your own, that model again, since a checkpoint holds no code.
    # Repeat the flag for an extractor of your own. A timm or Hugging Face model is remembered.
    victim: tyro.conf.UseAppendAction[tuple[str, ...]] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerdictFlags:
    """Where the verdicts go, and whether they can be repeated."""

    # Also write the rows to this .csv file. One that exists is replaced only if this command wrote
    # it and nobody has changed it since.
    csv: Path | None = None
    # Fixes the draws of a random defense, so that a run can be repeated. By default they come from
    # the system's entropy, so that an attacker cannot foresee them.
    seed: int | None = None


def _print_row(row: tuple[str, ...]) -> None:
    """Print one line of text, even if the output's encoding lacks a character of a file's name."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\t".join(map(printable, row)).encode(encoding, "backslashreplace").decode(encoding))


def _print_note(note: str) -> None:
    print(printable(note), file=sys.stderr)


def _split_off_files(words: Sequence[str]) -> tuple[list[str], list[Path]]:
    """Separate the words of --normalise from any image files that follow them.

    The flag takes every word up to the next flag, so in `--normalise imagenet dog.jpg` it gets the
    file too.
    """
    files = [word for word in words[1:] if Path(word).exists() and not word.isdecimal()]
    own = [*words[:1], *(word for word in words[1:] if word not in files)]
    return own, [Path(file) for file in files]


def predict(
    images: tyro.conf.Positional[tuple[Path, ...]],
    model: ModelFlags,
    verdict: VerdictFlags,
) -> None:
    """Print a label or "rejected", and a score, for each image.

    The score is the detector's if the model has one in front, and is then higher for suspect
    images. Otherwise it is the probability of the leading class.

    Args:
        images: Image files, or folders of them. One of the model's size is screened as it is. Any
            other is resized and cropped as a timm or Hugging Face model does it, or as the guard's
            data were, and is otherwise refused.
    """
    from jaxdef.core.secrecy import refuse_public_secrets
    from jaxdef.evaluation.screening import describe_score, image_files, open_for_screening, screen
    from jaxdef.evaluation.verdict_file import writing_verdicts

    csv, seed = verdict.csv, verdict.seed
    if seed is not None:
        check_seed(seed)
    normalise, more_images = _split_off_files(model.normalise)
    normalisation = parse_normalisation(normalise)
    images = (*images, *more_images)
    if not images:
        raise InputError("name at least one image file")
    with writing_verdicts(csv) if csv else contextlib.nullcontext() as write_row:
        found = image_files(images)
        defense, class_names, card = open_for_screening(model.model, model.victim, normalisation)
        refuse_public_secrets(defense)
        for path in found.left_out:
            _print_note(
                f"{path} is not screened: it is hidden, a backup, or no image in a known format."
            )
        _print_note(describe_score(defense))
        answers = screen(defense, class_names, found.images, seed, card, _print_note)
        for path, (label, score) in zip(found.images, answers, strict=True):
            row = str(path), label, f"{score:.4f}"
            _print_row(row)
            if write_row:
                write_row(*row)
