"""Finds the logits in what a model returns."""

from collections.abc import Mapping
from typing import Any


def logits_in(output: Any) -> Any:
    """The output's `logits` field or key if it has one, as Hugging Face's do; else the output."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    return getattr(output, "logits", output)
