"""One attack on many images, and the judge of what it finds.

From the outside in:

- `settings`, `judge` and `problem` hold what was asked for. Only the `Judge` gives verdicts.
- `attempt` runs one attack, has its examples judged, and returns an `Outcome`. `cascade` does so
  for several attacks in turn.
- `schedule` keeps a fixed number of *lanes* full. A lane holds one image's search; when that ends,
  a waiting image takes its place. `lane_group`, `queue`, `memory` and `narrowing` serve it.
- `reduced_precision` chooses the precision of a search, with help from `fragile_gradient`.
- `head_start` compiles the search on a PyTorch module while the module is being verified.
- `lane` compiles `step` for all lanes at once. `step` is one image's start, step and result.

The search runs on the model's *search copy*, which is optimised and may round differently.
`perturb` uses `step` directly, with no scheduler and no judge, and so can be traced.

An image's random key is `fold_in(key, its number)`, so its draws do not depend on the batch size,
the devices or resuming. The model sees each image as a batch of one under `vmap`, so images cannot
affect one another.
"""
