"""The manual's links, flags and reference agree with the repository. Nothing here runs a model."""

import re
from pathlib import Path

import pytest

from experiments.make_reference import pages
from jaxdef.cli import main

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("**/*.md"))]


def prose(page):
    """The page without its blocks of code."""
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    known = {page: anchors(page) for page in PAGES}
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\(([^):\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in known.get(target, ())):
                broken.append(f"{page.name}: {link}")
    assert not broken, "\n".join(broken)


def test_the_index_lists_every_page():
    index = prose(DOCS / "README.md")
    unlisted = [page.name for page in DOCS.glob("*.md") if f"({page.name})" not in index]
    assert unlisted == ["README.md"]


@pytest.mark.parametrize(
    "command", ["train", "evaluate", "guard", "protect", "predict", "buzz", "detection", "demo"]
)
def test_the_commands_shown_use_flags_that_exist(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    text = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    shown = re.findall(rf"^\s*jaxdef {command}\b([^#\n]*)", text, re.MULTILINE)
    assert shown
    assert set(re.findall(r"--[a-z-]+", " ".join(shown))) <= flags


def test_the_reference_is_current():
    written = [ROOT / "docs/api.md", *ROOT.glob("docs/api/*")]
    stored = {path: path.read_text(encoding="utf-8") for path in written}
    assert stored == pages(), "python -m experiments.make_reference"


def test_the_reference_gives_arguments_results_examples_and_papers():
    texts = {path.stem: text for path, text in pages().items()}
    assert "- [`PRD`](api/detectors.md#prd): Pixel reconstruction detection" in texts["api"]
    entry = texts["detectors"].partition("\n## train_vae\n")[2].partition("\n## ")[0]
    for part in (
        "train_vae(images, domain, recipe=Recipe(epochs=1, optimizer='adam',",
        "\n- `kl_weight`: β.",
        "\n**Returns:** A `Transform`",
        "\n```pycon\n>>> vae = ",
        "\n**Reference:** Gao",
    ):
        assert part in entry
    assert (
        "### `LID.of(model, clean_images, *, neighbours=range(10, 91, 10))`" in texts["detectors"]
    )
    assert "\n- `queries`: " in texts["attacks"].partition("\n## RayS\n")[2].partition("\n## ")[0]
