"""Which names in an evaluation's report the user chose, so that the glossary leaves them alone."""

from collections.abc import Iterator

from jaxdef.report.evaluation.columns import weaker_attacker_budgets
from jaxdef.report.glossary import UserName
from jaxdef.storage.runs.cells import cells_of
from jaxdef.storage.runs.run import Run


def user_names(run: Run) -> Iterator[UserName]:
    """The names of the models, threats and attacks in all the cells."""
    for cell in cells_of(run):
        settings = cell.settings
        # Older runs do not record their attacks' kinds, so those attacks get no definitions.
        kinds = settings.get("attack_kinds", {})
        for name in (
            settings["model"],
            cell.rows[0].subject,
            settings.get("threat", ""),
            settings["norm"],
        ):
            yield UserName(name)
        for name in settings["attacks"]:
            yield UserName(name, kinds.get(name))
        for name in weaker_attacker_budgets(cell):
            yield UserName(name)
        yield from _cascade_members(cell, kinds)


def _cascade_members(cell: Run, kinds: dict[str, str | None]) -> Iterator[UserName]:
    """The lines of the cascade's table, except those that `auto` named entirely by itself."""
    cascades = [name for name in cell.settings["attacks"] if kinds.get(name) in ("auto", "cascade")]
    for name, *_ in cell.details.get("passes", ()):
        # A line is named CASCADE/MEMBER, or just MEMBER if there is only one cascade.
        full_name = f"{cascades[0]}/{name}" if len(cascades) == 1 else name
        cascade, _, member = full_name.rpartition("/")
        if kinds.get(cascade) != "auto":
            yield UserName(name, kinds.get(full_name))
            continue
        has_users_prefix = name != member
        names_another_attack = kinds.get(name, name) != name
        if has_users_prefix or names_another_attack:
            yield UserName(name)
