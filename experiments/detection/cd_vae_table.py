"""Table 5: CD-VAE's reconstruction in place of FreqVAE's."""

from experiments.detection.shared import print_tables

print_tables("cd-vae", analysis="cd-vae")
