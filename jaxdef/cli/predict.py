"""`jaxdef predict`."""

import contextlib
import sys
from pathlib import Path

import tyro

from jaxdef.cli.model_flags import Normalise, parse_normalisation
from jaxdef.cli.settings import check_seed
from jaxdef.core.errors import InputError
from jaxdef.core.text import printable


def _show(row: tuple[str, ...]) -> None:
    """Print one line of text, even if the output's encoding lacks a character of a file's name."""
    encoding = sys.stdout.encoding or "utf-8"
    print("\t".join(map(printable, row)).encode(encoding, "backslashreplace").decode(encoding))


def _tell(note: str) -> None:
    print(printable(note), file=sys.stderr)


def predict(
    images: tyro.conf.Positional[tuple[Path, ...]],
    model: str,
    csv: Path | None = None,
    seed: int | None = None,
    victim: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
    normalise: Normalise = (),
) -> None:
    """Print a label or "rejected", and a score, for each image.

    The score is the detector's if the model has one in front, and is then higher for suspect
    images. Otherwise it is the probability of the leading class.

    Args:
        images: Image files, or folders of them, of the size that the model takes. Resizing would
            change what a detector looks for, so only timm and Hugging Face models do it.
        model: A checkpoint folder, a run of train or detection, file.py:function, timm:NAME,
            hf:NAME, or such a model's folder.
        csv: Also write the rows to this .csv file. One that exists is replaced only if this
            command wrote it and nobody has changed it since.
        seed: Fixes the draws of a random defense, so that a run can be repeated. By default they
            come from the system's entropy, so that an attacker cannot foresee them.
        victim: If --model guards a model of your own, that model again, since a checkpoint holds
            no code. Repeat the flag for an extractor of your own.
    """
    from jaxdef.core.secrecy import refuse_public_secrets
    from jaxdef.evaluation.screening import describe_score, image_files, open_for_screening, screen
    from jaxdef.evaluation.verdict_file import writing_verdicts

    if seed is not None:
        check_seed(seed)
    # The flag takes every word that follows it, so in `--normalise imagenet dog.jpg` the file too.
    files = [x for x in normalise[1:] if Path(x).exists() and not x.isdecimal()]
    normalisation = parse_normalisation(
        [*normalise[:1], *(x for x in normalise[1:] if x not in files)]
    )
    images = (*images, *map(Path, files))
    if not images:
        raise InputError("name at least one image file")
    with writing_verdicts(csv) if csv else contextlib.nullcontext() as write:
        found = image_files(images)
        defense, class_names, card = open_for_screening(model, victim, normalisation)
        refuse_public_secrets(defense)
        for path in found.left_out:
            _tell(f"{path} is not screened: it is hidden, a backup, or no image in a known format.")
        _tell(describe_score(defense))
        answers = screen(defense, class_names, found.images, seed, card, _tell)
        for path, (label, score) in zip(found.images, answers, strict=True):
            row = str(path), label, f"{score:.4f}"
            _show(row)
            if write:
                write(*row)
