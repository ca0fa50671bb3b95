"""The folder that a run writes: its files, their formats, and how they are replaced safely.

- `rows` and `run` define what is stored, and `cells` and `budgets` read parts of it.
- `folder` reads and writes `run.json`, `results.csv` and `figures.npz`. `migrations` updates
  older runs as they are read.
- `publish` moves a finished run into its folder. `ledger` tells it which files jaxdef may replace,
  and `earlier` keeps the figures of the run that was there before.

Tables and pages are made by `jaxdef.report`, which hands them to `publish` as bytes.
"""
