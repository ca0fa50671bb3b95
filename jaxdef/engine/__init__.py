"""`run`, `craft` and `judge`, which check a set-up, search, and report the outcome."""
