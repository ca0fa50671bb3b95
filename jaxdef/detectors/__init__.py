"""Detectors of adversarial images. Choose a method, and `fit` makes a detector of it.

A `Method` turns images into named groups of features, most often from a network's hidden layers
(`Layers`). `fit` chooses among the groups and trains a small head on them, from the clean, noisy
and adversarial images that `make_triples` or `mixed_triples` gives. The resulting `FittedDetector`
scores images, and `calibrate` puts it in front of a classifier.
"""

from jaxdef.detectors.control import Activations
from jaxdef.detectors.hidden.extractor import Layers
from jaxdef.detectors.kdbu import KDBU
from jaxdef.detectors.learned import FittedDetector, fit
from jaxdef.detectors.lid import LID
from jaxdef.detectors.magnet import MagNet
from jaxdef.detectors.mahalanobis import Mahalanobis
from jaxdef.detectors.method import Method
from jaxdef.detectors.mixture import mixed_triples
from jaxdef.detectors.mrd import MRD
from jaxdef.detectors.reconstruction.autoencoder import JointReconstruction, train_vae
from jaxdef.detectors.reconstruction.cdvae import train_cd_vae
from jaxdef.detectors.reconstruction.difference import FRD, PRD, ActivationChange
from jaxdef.detectors.sid import SID
from jaxdef.detectors.triples import Triples, make_triples
from jaxdef.training.mae import train_mae
from jaxdef.training.simclr import train_simclr

__all__ = [
    "FRD",
    "KDBU",
    "LID",
    "MRD",
    "PRD",
    "SID",
    "ActivationChange",
    "Activations",
    "FittedDetector",
    "JointReconstruction",
    "Layers",
    "MagNet",
    "Mahalanobis",
    "Method",
    "Triples",
    "fit",
    "make_triples",
    "mixed_triples",
    "train_cd_vae",
    "train_mae",
    "train_simclr",
    "train_vae",
]
