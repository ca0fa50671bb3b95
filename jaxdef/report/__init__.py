"""Turning a run's results into tables, plots, sentences and an HTML page.

A report is made from a `jaxdef.storage.runs.run.Run` alone, so it can be rebuilt from a run folder
at any time. Each kind of run says what its report holds in a `RunKind`.

- The building blocks are `text`, `budgets`, `table`, `layouts`, `plot`, `gallery` and `glossary`.
- `shown`, `metrics` and `best` decide how a table looks to people, and `formats`, `latex` and
  `terminal` write it.
- `gate` holds a gate's verdict, and `summary` gives an evaluation's result to scripts.
- `run_kind` is the interface. `evaluation/`, `training` and `selection` implement it here, and each
  study does so in its own package. `kinds` finds the kind of a given run.
- `page` assembles `report.html`, and `comparison` sets several runs side by side.
- `results` is the public `Results` class, and `workspace` is how a command fills its run folder.

matplotlib, Jinja2, Pillow and rich are imported where they are used, because they are slow to
import and most users of `Results` do not need them.
"""
