"""`jaxdef predict`."""

import sys
from pathlib import Path

import tyro

from jaxdef.cli.settings import check_seed
from jaxdef.core.errors import InputError

_HEADER = ["image", "label", "score"]
_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


def predict(
    images: tyro.conf.Positional[tuple[Path, ...]],
    model: str,
    csv: Path | None = None,
    seed: int = 0,
    victim: tyro.conf.UseAppendAction[tuple[str, ...]] = (),
) -> None:
    """Print a label or "rejected", and a score, for each image.

    The score is the detector's if the model has one in front, and is then higher for suspect
    images. Otherwise it is the probability of the leading class.

    Args:
        images: Image files, or folders of them, of the size that the model takes. Resizing would
            change what a detector looks for, so only timm and Hugging Face models do it.
        model: A checkpoint folder, a run of train or detection, file.py:function, timm:NAME,
            hf:NAME, or such a model's folder.
        csv: Also write the rows to this .csv file.
        seed: Fixes the draws of a random defense.
        victim: If --model guards a model of your own, that model again, since a checkpoint holds
            no code. Repeat the flag for an extractor of your own.
    """
    from jaxdef.core.files import refuse_to_replace, write_text
    from jaxdef.evaluation.screening import describe_score, image_files, open_for_screening, screen
    from jaxdef.report.spreadsheet import csv_text, inert

    check_seed(seed)
    if not images:
        raise InputError("name at least one image file")
    if csv and csv.suffix.lower() != ".csv":  # `--csv *.png` would overwrite the first image.
        raise InputError(f"--csv is {csv}; name a file that ends in .csv")
    if csv:
        refuse_to_replace(csv, ",".join(_HEADER) + "\n")
    images = tuple(image_files(images))
    defense, class_names, card = open_for_screening(model, victim)
    answers = screen(defense, class_names, images, seed, card)
    rows = [
        (str(path), label, f"{score:.4f}")
        for path, (label, score) in zip(images, answers, strict=True)
    ]
    print(describe_score(defense), file=sys.stderr)
    print("\n".join("\t".join(cell.translate(_ESCAPES) for cell in row) for row in rows))
    if csv:
        cells = [[inert(path), inert(label), score] for path, label, score in rows]
        write_text(csv, csv_text([_HEADER, *cells]))
