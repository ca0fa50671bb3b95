"""Checks that a robustness figure would mean something. `docs/checks.md` lists what they find.

Each `check_*` function returns a list of `Diagnostic`s, which is empty if all is well. A diagnostic
is a correction, a refusal or a warning, and it is the caller who raises the refusals.

- `setup` runs the checks of the model and the data, which are in `images`, `labels`, `outputs`,
  `pixels` and `purity`. `evidence` says when a change in accuracy is more than chance.
- `blind_attack` finds attacks that can learn nothing from this model.
- `corrections` changes a search that would flatter the model.

Signs that show only during a search are in `jaxdef.search.warning_signs`.
"""
