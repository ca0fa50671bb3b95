"""Table 4: CG-Attack and TAIG."""

from experiments.detection.shared import print_tables

print_tables("real-attacks", analysis="real-attacks")
