"""What `attacks.Auto` does: probe the model, plan the attacks, and run the plan.

`probe` asks a few clean images what the model offers, and returns `Findings`. `plan` turns those
into a list of `Pass`es, which is plain data and needs no model. `run` carries the list out as a
cascade; `near_misses` chooses the images for its longest searches. Afterwards `sweep` tries other
radii, and `weaker_attackers` measures attackers who have only labels or scores.

To teach `Auto` a new kind of defense, add a field to `Findings`, set it in `probe`, and add the
passes that it calls for in `plan`.
"""
