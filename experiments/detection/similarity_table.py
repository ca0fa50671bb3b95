"""Table 7: features' similarity before and after reconstruction."""

from experiments.detection.shared import print_tables

print_tables("similarity", analysis="transfers")
