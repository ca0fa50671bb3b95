"""Wrappers that make a gradient attack's examples carry over to other models.

Each changes the gradient that its `base` sees, and they nest in any order; `base.py` says how.
"""
