"""Finds where a module cuts the gradient from its scores to the image, and mends it for a search.

The module runs as it was written, while a *tape* lists each step that depends on the image. The
tape has a backward pass of its own, which takes no notice of `no_grad`, `detach` or a custom
backward, and has a rule for each step that autograd cannot cross. Such a rule, a *mend*, may be
wrong at no risk, since the module as given is the judge.

- Taping: `taping` fills a `tape` from what `listening` hears, and `causes` notes the cuts. `calls`
  makes one step of each call of a smooth network, which `submodules` intercepts. The backward pass
  runs that call again, so memory does not grow with a purifier's loop.
- Mends: `derivatives` has the rules for operators, `quantised` those for quantised layers, and
  `crossings` the one for arrays that come back from NumPy, where `warps` follows moved pixels.
  `scores` finds the smooth scores behind a vote.
- Watching: `watching` tapes a few images. `findings` says what it saw, at the lines that `places`
  finds, and `inner_networks` lists the classifiers that were called and what they were given.
- Stand-ins: `surrogates` builds them, from the `bridges` and from each `fitted_network`. That has
  the maps of `fitting`, and the flips, crops and shuffles that `views` measures.

`results` holds the types that the rest of jaxdef sees. It alone does not import PyTorch.
"""
