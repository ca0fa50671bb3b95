"""The one error that means "change your input"."""


class InputError(ValueError):
    """A file, array or setting cannot be used. The message names the cause and the remedy."""
