"""Print a `jaxdef buzz` run's main table as docs/buzz.md has it, ready to paste."""

from pathlib import Path

import tyro

import jaxdef

PAPERS = "pure", "mixed", "boundary"
HEADER = [
    *("Defense", "Clean accuracy", *(f"δ {x}" for x in (*PAPERS, "own-copy", "all"))),
    *("Strongest attack", "δ all, the paper's attacks", "Lead over BUZZ-8"),
]


def number(value: float) -> str:
    return f"{value:z.2f}".replace("-", "−")


def cells(results: jaxdef.Results, defense: str) -> list[str]:
    rows = results.select(subject=defense).rows
    found = {(x.threat_model, x.metric): x for x in rows if x.attack in ("all", "none")}

    def figure(threat_model: str, metric: str, interval: bool = False) -> str:
        """The figure, with the paper's in round brackets."""
        if (row := found.get((threat_model, metric))) is None:
            return ""
        text = number(row.value)
        if interval:
            text += f" [{number(row.low)}, {number(row.high)}]"
        paper = found.get((threat_model, "paper_delta"), row).paper
        return text if paper is None else f"{text} ({number(paper)})"

    betas = [x for x in rows if x.metric == "defense_accuracy" and x.attack != "all"]
    black_box = [x for x in betas if x.threat_model not in ("white-box", "adaptive")]
    strongest = min(black_box, key=lambda x: (x.value, -x.n), default=None)
    return [
        f"`{defense}`",
        figure("clean", "clean_accuracy"),
        *(figure(x, "delta") for x in (*PAPERS, "own-copy")),
        figure("all", "delta", interval=True),
        f"{strongest.threat_model} `{strongest.attack}`" if strongest else "",
        figure("all", "paper_delta"),
        figure("all", "lead", interval=True),
    ]


def main(run: Path, /) -> None:
    results = jaxdef.Results.load(run)
    defenses = [row.subject for row in results.select(metric="gamma").rows]
    print(f"| {' | '.join(HEADER)} |", "|---" * len(HEADER) + "|", sep="\n")
    for defense in defenses:
        print(f"| {' | '.join(cells(results, defense))} |")


if __name__ == "__main__":
    tyro.cli(main)
