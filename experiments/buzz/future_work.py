"""Beyond the paper: the randomised BUZZ, and an attacker with a BUZZ of their own."""

from experiments.buzz.shared import print_tables, study_from_arguments

defenses = "buzz-4", "buzz-8", "buzz-random"
print_tables(study_from_arguments().run("pure", "mixed", "boundary", "adaptive", defenses=defenses))
