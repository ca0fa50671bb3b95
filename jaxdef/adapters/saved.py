"""Forwards to the modules that replace this one."""

# ruff: noqa
from typing import TYPE_CHECKING, Any

from jaxdef.adapters.checkpoints import MODEL_FOLDER, models_in

if TYPE_CHECKING:
    from jaxdef.loading.saved import load, load_with_class_names, save
else:

    def __getattr__(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        from jaxdef.loading import saved

        return getattr(saved, name)
