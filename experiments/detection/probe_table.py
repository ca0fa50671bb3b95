"""Table 9: telling before from after, among images that keep their label."""

from experiments.detection.shared import print_tables

print_tables("probe", analysis="transfers")
