"""Table 7 (Fashion-MNIST) or 10 (CIFAR-10): every defense under pure attacks."""

from experiments.buzz.shared import print_tables, study_from_arguments

print_tables(study_from_arguments().run("pure"))
