"""Table 8 (Fashion-MNIST) or 11 (CIFAR-10): every defense under boundary attacks."""

from experiments.buzz.shared import print_tables, study_from_arguments

print_tables(study_from_arguments().run("boundary"))
