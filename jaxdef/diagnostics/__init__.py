"""Checks of the model, the data and the attack. They run before a search."""
