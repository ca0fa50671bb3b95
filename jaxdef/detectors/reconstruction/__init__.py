"""PRD and FRD (Gao et al.): adversarial images change more when a VAE rebuilds them."""
