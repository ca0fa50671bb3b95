"""Diagnostics as data, and the evidence that a refusal needs."""

import math
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from jaxdef import Diagnostic, InputError
from jaxdef.core.diagnostic import RefusalError, allowed_kinds, merged
from jaxdef.core.diagnostic_kinds import KINDS
from jaxdef.diagnostics.evidence import Change
from jaxdef.diagnostics.labels import check_chance, check_order
from jaxdef.storage.checkpoints.codec import decode, encode


@pytest.mark.parametrize(("gained", "lost"), [(10, 0), (13, 2), (5, 5), (700, 580), (0, 3)])
def test_the_sign_test_agrees_with_scipy(gained, lost):
    expected = binomtest(gained, gained + lost, alternative="greater").pvalue
    assert math.exp(Change(gained, lost)._log_p_value()) == pytest.approx(expected)


def _handlings(labels, answers, classes, names=()):
    seen = labels, answers, classes, names
    return [x.handling for x in check_order(*seen) + check_chance(*seen)]


def test_no_answers_on_nine_images_bear_a_refusal():
    labels, names = np.arange(9), [*map(str, range(1, 101))]
    for answers in (labels + 1, labels[::-1], 0 * labels + 20):
        assert "refused" not in _handlings(labels, answers, 100, names)


def test_weak_models_with_the_right_labels_are_never_refused():
    generator = np.random.default_rng(0)
    for _ in range(600):
        classes, count = generator.choice([2, 10, 100]), generator.choice([8, 32, 200])
        labels = generator.integers(classes, size=count)
        # Every mistake goes to the next class, which is what a shift of the labels looks like.
        answers = np.where(generator.random(count) < 0.6, labels, (labels + 1) % classes)
        assert "refused" not in _handlings(labels, answers, classes)


def test_a_class_that_the_model_takes_for_another_is_no_proof():
    labels = np.repeat([3, 7], 100)
    assert _handlings(labels, np.where(labels == 3, 4, 7), 10) == ["warned"]


def test_a_reordering_is_refused_with_the_order_that_fits():
    labels = np.arange(60) % 3
    (found,) = check_order(labels, 2 - labels, 3, ["cat", "dog", "fox"])
    assert found.handling == "refused" and found.remedy.endswith("fits: fox, dog, cat.")


def test_counts_are_added_and_other_numbers_are_not():
    def flat(count):
        return Diagnostic("masked-gradient", {"flat": count, "images": 8}, about="pgd-10")

    radius = Diagnostic("whole-range", {}, {"radius": 1.0})
    found = merged([flat(1), radius, flat(5), radius], {"images": 24})
    assert [x.counts for x in found] == [{"flat": 6, "images": 24}, {}] and found[1] == radius
    assert str(found[0]).startswith("pgd-10: ") and "for 6 of 24 images" in str(found[0])


def test_a_diagnostic_is_stored_and_a_refusal_crosses_processes():
    found = Diagnostic("quota", {"changed": np.int64(3), "checked": 8})
    assert decode(*encode(found)) == found
    assert str(pickle.loads(pickle.dumps(RefusalError(found)))).endswith("--allow quota.")


def test_only_known_kinds_can_be_allowed():
    assert allowed_kinds("one-draw") == {"one-draw"}
    with pytest.raises(InputError, match=r"'zero_gradient' cannot be allowed; .* zero-gradient"):
        allowed_kinds(["zero_gradient"])


def test_the_manual_lists_each_kind_under_its_handling():
    page = (Path(__file__).parents[2] / "docs/checks.md").read_text(encoding="utf-8")
    listed = {
        kind: section.partition("\n")[0].lower()
        for section in page.split("\n## ")
        for kind in re.findall(r"^\| `([a-z-]+)` \|", section, re.MULTILINE)
    }
    assert listed == {name: kind.handling for name, kind in KINDS.items()}
