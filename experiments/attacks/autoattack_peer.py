"""The authors' AutoAttack on one thread: the rows that it leaves correct, and its CPU seconds.

    PYTHONPATH=AUTO_ATTACK python experiments/attacks/autoattack_peer.py MODEL DATA --eps 0.3

MODEL is `file.py:function`, which returns a PyTorch module. DATA is an .npz file with `x_test` and
`y_test`. AUTO_ATTACK is the folder of fra31/auto-attack. The last line printed is JSON,
which `autoattack_race.py` compares with jaxdef.
"""

import argparse
import importlib
import json
import runpy
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--eps", type=Fraction, required=True)
    parser.add_argument("--norm", choices=["linf", "l2", "l1"], default="linf")
    parser.add_argument("--rows", default="0:1000", help="FIRST:END, or a JSON file with a list")
    parser.add_argument("--only", nargs="+", help="a part of the suite, such as apgd-ce apgd-t")
    parser.add_argument("--batch", type=int, default=125)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a file in which to keep the JSON")
    options = parser.parse_args()
    torch.set_num_threads(1)
    file, _, name = options.model.rpartition(":")
    model = runpy.run_path(file)[name]().eval().requires_grad_(False)
    if options.rows.endswith(".json"):
        rows = np.array(json.loads(Path(options.rows).read_text()))
    else:
        rows = np.arange(*map(int, options.rows.split(":")))
    with np.load(options.data) as data:
        images, labels = data["x_test"][rows], torch.tensor(data["y_test"][rows]).long()
    images = torch.tensor(images.reshape(*images.shape[:3], -1)).permute(0, 3, 1, 2) / 255

    suite = importlib.import_module("autoattack").AutoAttack(
        model, options.norm.capitalize(), float(options.eps), seed=options.seed, device="cpu"
    )
    suite.attacks_to_run = options.only or suite.attacks_to_run
    found = suite.run_standard_evaluation(images.contiguous(), labels, options.batch)
    left = rows[(model(found).argmax(1) == labels).numpy()]
    result = json.dumps({"correct": left.tolist(), "seconds": round(time.process_time(), 1)})
    print(result)
    if options.out:
        options.out.write_text(result)


if __name__ == "__main__":
    main()
