"""Which images a search in float32 breaks and one in bfloat16 does not, and the reverse.

    python experiments/attacks/lost_in_bfloat16.py MODEL DATA --eps 1/255 --rows 0:1000

MODEL is `file.py:function`, which returns a PyTorch module. DATA is an .npz file with `x_test` and
`y_test`. The times include compiling. It exits with an error if bfloat16 loses a break.
"""

import argparse
import runpy
import sys
import time
from fractions import Fraction
from pathlib import Path

import numpy as np

import jaxdef
from jaxdef import attacks

ATTACKS = {"pgd": attacks.PGD(), "apgd-ce": attacks.APGDCE(), "auto": attacks.Auto()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--eps", type=Fraction, required=True, help="the L∞ radius, such as 1/255")
    parser.add_argument("--rows", default=":", help="FIRST:END")
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    options = parser.parse_args()
    file, _, name = options.model.rpartition(":")
    model = runpy.run_path(file)[name]().eval().requires_grad_(False)
    rows = slice(*(int(x) if x else None for x in options.rows.split(":")))
    with np.load(options.data) as data:
        images, labels = data["x_test"][rows], data["y_test"][rows]
    threat, lost = jaxdef.Linf(float(options.eps)), 0
    for attack in options.attacks:
        correct = {}
        for precision in "bfloat16", "float32":
            start = time.perf_counter()
            outcome = jaxdef.run(
                ATTACKS[attack], model, images, labels, threat, precision=precision
            )
            correct[precision], seconds = outcome.correct, time.perf_counter() - start
            print(f"{attack} in {precision}: {outcome.correct.sum()} stay correct, {seconds:.0f} s")
        only_float32 = np.flatnonzero(correct["bfloat16"] & ~correct["float32"])
        only_bfloat16 = np.flatnonzero(correct["float32"] & ~correct["bfloat16"])
        print(f"  bfloat16 loses {only_float32} and gains {only_bfloat16}", flush=True)
        lost += len(only_float32)
    sys.exit(f"bfloat16 lost {lost} breaks" if lost else 0)


if __name__ == "__main__":
    main()
