"""Labelled images, by name or from files."""

from jaxdef.data.dataset import Dataset, Split
from jaxdef.data.load import load_data

__all__ = ["Dataset", "Split", "load_data"]
