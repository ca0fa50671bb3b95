"""The settings of a run. `run`, `craft`, `judge`, `evaluate` and the studies share this record."""

import dataclasses
from collections.abc import Iterable

from jaxdef.core.diagnostic import allowed_kinds
from jaxdef.core.errors import InputError
from jaxdef.core.jpeg import Jpeg, parse_codec
from jaxdef.core.precision import Precision, check_precision


def check_batch_size(batch_size: int | None) -> None:
    if batch_size is not None and batch_size < 1:
        raise InputError(f"the batch size is {batch_size}; it must be at least 1")


@dataclasses.dataclass(frozen=True, init=False)
class Settings:
    """How to search and judge, whatever the attack, model and threat. Checked when it is made."""

    seed: int
    """Of every random draw, the attack's and the defense's."""
    batch_size: int | None
    """Images in flight at once; None sizes the batch to the device. It changes no random draw."""
    precision: Precision
    """Of a gradient attack's search. `search.reduced_precision` explains `auto`."""
    eight_bit: bool
    """Search and judge on multiples of 1/255. `survive` implies it."""
    survive: str | None
    """The compression that images pass through before the model sees them, such as `jpeg:75`."""
    stop_early: bool
    """Leave an image at its first success within a finite radius."""
    allow: frozenset[str]
    """The kinds of diagnostic that are only warned of, and neither refused nor corrected."""

    def __init__(
        self,
        *,
        seed: int = 0,
        batch_size: int | None = None,
        precision: Precision = "auto",
        eight_bit: bool = False,
        survive: str | None = None,
        stop_early: bool = True,
        allow: str | Iterable[str] = (),
    ) -> None:
        check_precision(precision)
        check_batch_size(batch_size)
        vars(self).update(
            seed=seed,
            batch_size=batch_size,
            precision=precision,
            eight_bit=eight_bit or survive is not None,
            survive=None if survive is None else f"jpeg:{parse_codec(survive).quality}",
            stop_early=stop_early,
            allow=allowed_kinds(allow),
        )

    @property
    def codec(self) -> Jpeg | None:
        """The codec that `survive` names."""
        return None if self.survive is None else parse_codec(self.survive)
