"""The BUZZ study's terms, which a report's page defines wherever it uses them."""

from jaxdef.report.glossary import Terms

TERMS = Terms(
    metrics={
        "δ": "p − p_d·β, the accuracy lost to the defense and the attack together; lower is better",
        "β": "the share of correctly classified images on which an attack fails",
        "γ": "p − p_d, the clean accuracy lost to the defense alone",
        "p": "the undefended network's clean accuracy",
        "p_d": "the defense's clean accuracy",
    },
    threat_models={
        "own-copy": "the attacker knows the design, and transfers examples from a copy with their "
        "own weights and secrets. In past-gates-retried they submit several examples of each image",
        # Older run folders have these two.
        "own-buzz": "examples come from the attacker's own BUZZ, which has other secrets",
        "own-anchored": "examples come from the attacker's own anchored BUZZ",
    },
    subjects={
        "vanilla": "the undefended network",
        "vanillat": "the undefended network, abstaining below the given confidence",
        "buzz": "networks behind secret transforms, abstaining unless enough agree (buzz-8 needs "
        "all eight)",
        "guarded-anchor": "the undefended network and a robust one, which must agree, behind "
        "detectors",
        "liu": "two different networks that must agree",
        "adp": "an ensemble trained for diversity",
        "xie": "random resizing and padding",
        "madry": "adversarial training with PGD",
        "tramer": "adversarial training on other networks' examples",
        "muldef": "a random choice among several networks",
        "bart": "a random series of image transforms",
        "odds": "a test of how the logits move under noise",
    },
    symbols=("β", "p", "p_d"),
)
