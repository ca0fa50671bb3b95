"""The naive figure: what plain PGD leaves correct when it follows the model's own gradient.

The report sets it beside `Auto`'s, to show how much a defense owes to hindering that attack. If it
breaks an image that `Auto`'s passes left, the cascade keeps that example.
"""

import numpy as np

from jaxdef.adapters.access import why_no_gradient
from jaxdef.attacks.gradient.pgd import BIM
from jaxdef.core.images import to_float
from jaxdef.search.cascade import CascadeRun
from jaxdef.search.judge import spread
from jaxdef.search.predict import Stream
from jaxdef.search.search_copy import SearchCopy

STEPS, IMAGES, FEWEST_IMAGES = 10, 16, 4


def naive_figure(cascade: CascadeRun, count: int) -> tuple[int, int]:
    """The images left correct and the images tried, which are about `count`."""
    problem, best = cascade.problem, cascade.best
    judge, labels = problem.judge, np.asarray(problem.goals.label)
    if why_no_gradient(judge.defense, problem.images.shape[1:]):
        return int((judge.clean.label == labels).sum()), len(labels)
    numbers, examples = spread(len(labels), count), np.array(to_float(problem.images))
    as_given = SearchCopy(judge.defense, rewrite=False)
    naive = problem.replace(attack=BIM(steps=STEPS), search_copy=as_given, narrow=True)
    for done, found in naive.search(numbers):
        examples[done] = found.point
    answers, unbroken = np.array(labels), best.unbroken()
    answers[numbers] = judge.verdicts(examples, Stream.JUDGE, numbers, narrow=True).label
    best.keep_better(examples, answers, np.intersect1d(numbers, unbroken))
    if broken := len(unbroken) - len(best.unbroken()):
        cascade.passes.append(("naive", len(numbers), broken))
    return int((answers == labels)[numbers].sum()), len(numbers)
