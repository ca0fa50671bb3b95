"""Table 6: the training attack's strength, and CTR-balance sampling."""

from experiments.detection.shared import print_tables

print_tables("strengths", analysis="strengths")
