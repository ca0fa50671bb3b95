"""The public `run`, `craft` and `judge`.

`run` and `judge` check a user's arguments and set-up, and issue the warnings. `solve` is the part
between, which `evaluate` shares: it checks and corrects the attack, and hands it to `jaxdef.search`
or `jaxdef.auto`. `suite` fits `AutoAttack` to the model, and `zones` draws buffer-zone maps.
"""
