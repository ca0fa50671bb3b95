"""Tables 2, 12 and 13: every detector in every setting."""

from experiments.detection.shared import print_tables

print_tables("detection", "training-attacks")
