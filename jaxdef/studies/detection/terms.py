"""The detection study's terms, which a report's page defines wherever it uses them."""

from jaxdef.report.glossary import Terms

TERMS = Terms(
    metrics={
        "AUC": "the chance that an adversarial image scores as more suspect than a normal one; 0.5 "
        "is guessing",
    },
    threat_models={
        "sm-nt": "examples come from a single other network, normally trained",
        "sm-at": "examples come from a single other network, adversarially trained",
        "em-nt": "examples come from an ensemble of normally trained networks",
        "em-at": "examples come from an ensemble of adversarially trained networks",
    },
    subjects={
        "lid": "local intrinsic dimensionality of hidden features",
        "mahalanobis": "hidden features' distance from the class means",
        "sid": "disagreement with a network that sees wavelet-smoothed images",
        "kd-bu": "kernel density and Bayesian uncertainty",
        "magnet": "an autoencoder's reconstruction error",
        "prd": "compares an image's features with those of its reconstruction by a VAE",
        "frd": "does so after reconstructing the amplitude (amp), the phase (pha) or both (joint)",
        "mrd": "jaxdef's own detector, on the layers' change in another view, logits and spectrum",
        "control": "the same features with no reconstruction",
        "base": "features come from the attacked network",
        "online": "features come from a separate network",
        "VAE": "a variational autoencoder",
    },
    symbols=("VAE",),
    note_keywords=("AUC",),
)
