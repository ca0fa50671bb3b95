"""`jaxdef.evaluate` and `jaxdef evaluate`: every model, under every attack, within every threat.

One model within one threat is a *cell* of the grid, and a single run is a grid of one cell. The
test images are taken in *chunks*, so that memory does not grow with their number. One attack on one
chunk of one cell is a *stage*, which is cached, so that a run can be resumed or enlarged.

An image takes this way to the engine:

1. `grid.Grid` opens the models and the data (`models_and_data`), and pairs each attack with the
   threats that it fits (`attack_threat_pairs`). `Grid.run` holds the run's folder.
2. `model_evaluation.ModelEvaluation` checks one model against the data (`setup_checks`), and then
   runs a stage for each chunk and pair.
3. `attacker.Attacker.attack` calls the engine's `solve`, or transfers examples from the sources.

On the way back, a stage's examples go to disk (`example_files`), and the rest is kept as a
`chunk_results.ChunkResult`. `summary.CellSummary` turns those into the rows of `results.csv`.
`gate` then checks them against a minimum and a `baseline`, if the user gave either.

`screening` and `verdict_file` serve `jaxdef predict`, which only asks a model for its verdicts.
"""
