"""The study of Gao et al.: detectors that learn from white-box examples and meet black-box ones."""
