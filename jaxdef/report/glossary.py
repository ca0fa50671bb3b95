"""The words and symbols of the tables, so that a page can be read without the docs."""

import re
from collections.abc import Iterable

THREAT_MODELS = {
    "white-box": "the attacker has the model and its gradients",
    "adaptive": "the attack is fitted to the defense's own design",
    "score-based": "the attacker only queries the model, and sees its scores",
    "boundary": "the attacker only queries the model, and sees only its labels",
    "own-buzz": "examples come from the attacker's own BUZZ, which has other secrets",
    "own-anchored": "examples come from the attacker's own anchored BUZZ",
    "pure": "examples are made on another network and transferred, with no queries",
    "mixed": "the attacker both queries the model and uses another network",
    "sm-nt": "examples come from a single other network, normally trained",
    "sm-at": "examples come from a single other network, adversarially trained",
    "em-nt": "examples come from an ensemble of normally trained networks",
    "em-at": "examples come from an ensemble of adversarially trained networks",
}
_TERMS = {
    "δ": "p − p_d·β, the accuracy lost to the defense and the attack together; lower is better",
    "β": "the share of correctly classified images on which an attack fails",
    "γ": "p − p_d, the clean accuracy lost to the defense alone",
    "p": "the undefended network's clean accuracy",
    "p_d": "the defense's clean accuracy",
    "AUC": "the chance that an adversarial image scores as more suspect than a normal one; 0.5 is "
    "guessing",
    "abstained": "the model refused to answer, which never counts as the attacker's success",
    "success": "the attacker's goal was met, on images that were wrong from the start too",
    "L∞": "the largest change to any pixel value, on pixels in [0, 1]",
    "L2": "the Euclidean length of the change",
    "L1": "the sum of the absolute changes",
    **THREAT_MODELS,
    "vanilla": "the undefended network",
    "vanillat": "the undefended network, abstaining below the given confidence",
    "buzz": "networks behind secret transforms, abstaining unless all agree (buzz-8 has eight)",
    "liu": "two different networks that must agree",
    "adp": "an ensemble trained for diversity",
    "xie": "random resizing and padding",
    "madry": "adversarial training with PGD",
    "tramer": "adversarial training on other networks' examples",
    "muldef": "a random choice among several networks",
    "bart": "a random series of image transforms",
    "odds": "a test of how the logits move under noise",
    "lid": "local intrinsic dimensionality of hidden features",
    "mahalanobis": "hidden features' distance from the class means",
    "sid": "disagreement with a network that sees wavelet-smoothed images",
    "kd-bu": "kernel density and Bayesian uncertainty",
    "magnet": "an autoencoder's reconstruction error",
    "prd": "compares an image's features with those of its reconstruction by a VAE",
    "frd": "does so after reconstructing the amplitude (amp), the phase (pha) or both (joint)",
    "mrd": "jaxdef's own detector, on the layers' change under a blur, logits and spectrum",
    "control": "the same features with no reconstruction",
    "base": "features come from the attacked network",
    "online": "features come from a separate network",
    "VAE": "a variational autoencoder",
    "fgsm": "one signed gradient step",
    "bim": "repeated signed gradient steps",
    "pgd": "projected gradient steps from a random start",
    "mim": "gradient steps with momentum",
    "apgd": "gradient steps that tune their own size, on cross-entropy (ce) or aimed at each "
    "likely class (t)",
    "cw": "Carlini and Wagner's least L2 change",
    "ead": "the least change in a mix of L1 and L2",
    "deepfool": "steps to the nearest linearised boundary",
    "taig": "a transfer attack on integrated gradients",
    "square": "a random search that needs scores",
    "cg": "a search that needs scores, guided by other networks",
    "hsja": "HopSkipJump, which needs only labels",
    "rays": "RayS, which needs only labels",
    "adba": "ADBA, a search over signs that needs only labels",
    "ttba": "TtBA, a walk along the boundary in L2 that needs only labels",
    "drift": "a search for random models, by labels or by scores (score-drift)",
    "repeated": "a query attack that repeats the queries whose answers may be luck",
    "bidirectional": "a score-based search that turns round where the scores mislead",
    "oars": "Square, with queries far enough apart to pass a defense that remembers them",
    "blinded": "a query attack under noise, to pass a defense that remembers queries",
    "prior": "a search that needs scores, along other networks' gradients",
    "bsr": "a transfer attack on copies whose blocks are shuffled and rotated",
    "di": "a transfer attack on resized copies",
    "ti": "a transfer attack on blurred gradients",
    "vmi": "a transfer attack on gradients corrected by their neighbours'",
    "fmn": "the least change, found within a radius that shrinks and grows",
    "anneal": "gradient steps on a softened model, from many starts",
    "auto": "a cascade of attacks that fits itself to the model",
    "eot": "gradients averaged over the model's random draws",
    "bpda": "surrogate gradients for its hard steps",
}


def _among(text: str, terms: Iterable[str]) -> list[str]:
    return [x for x in terms if re.search(rf"(?<!\w){re.escape(x)}(?!\w)", text)]


def definitions(*texts: str) -> list[tuple[str, str]]:
    """Of the terms in these texts, and of the symbols that their definitions bring in."""
    found = _among(" ".join(texts), _TERMS)
    found += _among(" ".join(_TERMS[x] for x in found), ("β", "p", "p_d", "VAE"))
    return [(term, meaning) for term, meaning in _TERMS.items() if term in found]
