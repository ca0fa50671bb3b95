"""Table 6 (Fashion-MNIST) or 9 (CIFAR-10): every defense under mixed attacks."""

from experiments.buzz.shared import print_tables, study_from_arguments

print_tables(study_from_arguments().run("mixed"))
