"""Table 8: how often reconstruction keeps the label."""

from experiments.detection.shared import print_tables

print_tables("transfer-rate", analysis="transfers")
