"""What `attacks.Auto` does: probe the model, plan the attacks, and run them.

`run` is the entry point, and `passes` runs the attacks in order as a cascade. There are two kinds.

- Planned passes run on the model's search copy. `probe` asks a few clean images what the model
  offers, and returns `Findings`. `plan` turns those into a list of `Pass`es, which is plain data
  and needs no model. `allowance` gives each pass its images, by their margins and its own yield.
  `honest_scores` spares a plain model the attack by labels, and `lane_counts` saves compiling.
- Surrogate passes run on a stand-in, such as the defense's inner network. `candidates` lists the
  stand-ins, and `surrogate_passes` gives the budget to those that break most for their cost.

`draws` measures how many draws a random defense's gradient needs, and `costs` says what a costly
model can afford. The passes start again if `hidden_randomness` finds that a module is random on
their examples. After the passes, `planted` tests the attack, `naive` gives plain PGD's figure,
`sweep` tries other radii, and `weaker_attackers` measures attackers who have only labels or scores.
`side_budget` decides how much of that fits in the run, by the estimates in `work`.

To teach `Auto` a new kind of defense, add a field to `Findings`, set it in `probe`, and add the
passes that it calls for in `plan`. For a new stand-in, add a `Surrogate` in `candidates`. The
attacks of both kinds of pass come from the threat's `repertoire`, so for a new kind of threat, add
a subclass of that to `plan.repertoire_for`.
"""
