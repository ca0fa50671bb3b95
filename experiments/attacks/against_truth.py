"""How many breaks each attack misses, by a complete verifier's proofs.

    python experiments/attacks/against_truth.py MODEL DATA --verdicts VERDICTS.json
    python experiments/attacks/against_truth.py MODEL DATA --verdicts VERDICTS.json --rows LIST
    python experiments/attacks/against_truth.py MODEL DATA --eps 0.3 --rows 0:1000

MODEL is `file.py:function`, which returns a PyTorch module. DATA is an .npz file with `x_test` and
`y_test`. Under the function's name, VERDICTS has the radius `linf` and the rows of DATA that are
`safe` and `unsafe` within it. LIST names another list there, of rows that are all unsafe. Any other
row is open. It exits with an error if an attack breaks a safe image.
"""

import argparse
import json
import runpy
import sys
import time
from pathlib import Path

import jax
import numpy as np

import jaxdef
from jaxdef import attacks

ATTACKS = {
    "pgd": attacks.PGD(),
    "apgd-ce": attacks.APGDCE(),
    "apgd-t": attacks.APGDT(),
    "fmn": attacks.FMN(),
    "square": attacks.Square(queries=2000),
    "adba": attacks.ADBA(queries=2000),
    **{x: attacks.Auto(effort=x) for x in ("quick", "standard", "thorough")},
}


def chosen_rows(text: str, verdicts: dict, count: int) -> tuple[np.ndarray, list, list]:
    """The rows to attack, and those that are unsafe and safe."""
    if text in verdicts:
        return np.array(verdicts[text]), verdicts[text], []
    ends = (int(x) if x else None for x in text.split(":"))
    return np.arange(count)[slice(*ends)], verdicts.get("unsafe", []), verdicts.get("safe", [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--verdicts", type=Path)
    parser.add_argument("--eps", type=float, help="the L∞ radius, if there are no verdicts")
    parser.add_argument("--rows", default=":", help="FIRST:END, or the name of a list in VERDICTS")
    parser.add_argument("--attacks", nargs="+", choices=ATTACKS, default=list(ATTACKS))
    parser.add_argument("--precision", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a JSON file for each attack's broken rows")
    options = parser.parse_args()
    if (options.verdicts is None) == (options.eps is None):
        parser.error("give either --verdicts or --eps")
    file, _, name = options.model.rpartition(":")
    model = runpy.run_path(file)[name]().eval().requires_grad_(False)
    verdicts = json.loads(options.verdicts.read_text())[name] if options.verdicts else {}
    threat = jaxdef.Linf(verdicts.get("linf", options.eps))
    with np.load(options.data) as data:
        rows, unsafe, safe = chosen_rows(options.rows, verdicts, len(data["y_test"]))
        images, labels = data["x_test"][rows], data["y_test"][rows]
    images = images.reshape(*images.shape[:3], -1)
    unsafe, safe = np.isin(rows, unsafe), np.isin(rows, safe)

    print("| Attack | Proved breaks found | Missed | Safe broken | Open broken | CPU seconds |")
    print("|---|---|---|---|---|---|")
    details, impossible = {}, False
    for name in options.attacks:
        jax.clear_caches()  # So that each pays for its own compiling.
        start = time.process_time()
        settings = {"seed": options.seed, "precision": options.precision}
        outcome = jaxdef.run(ATTACKS[name], model, images, labels, threat, **settings)
        seconds, broken = time.process_time() - start, outcome.success
        counts = unsafe & broken, unsafe & ~broken, safe & broken, ~unsafe & ~safe & broken
        cells = f"`{name}`", *(x.sum() for x in counts), round(seconds)
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        impossible |= counts[2].any()
        details[name] = {"broken": rows[broken].tolist(), "passes": outcome.passes}
        if options.out:
            options.out.write_text(json.dumps(details))
    if impossible:
        sys.exit("a safe image was broken: the attack left the radius, or this is another model")


if __name__ == "__main__":
    main()
