"""Table 3: supervised, SimCLR and MAE extractors."""

from experiments.detection.shared import print_tables

print_tables("extractors", analysis="extractors")
