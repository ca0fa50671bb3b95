"""Fails if a script in the given folders reaches past jaxdef's public interface.

Ruff and import-linter can ban modules, but cannot hold a script to the names in `__all__`.
Ruff's SLF001 covers the underscore attributes of objects.
"""

import ast
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

MODULES = {f"jaxdef.{x}" for x in ("attacks", "defenses", "detectors", "testing", "studies")}
# It times internal code paths, for which users have no switch.
EXEMPT = Path("experiments/benchmarks/paths.py")


def is_public(dotted: str) -> bool:
    path, *names = dotted.split(".")
    if path != "jaxdef":
        return True
    value = importlib.import_module(path)
    for name in names:
        if not isinstance(value, ModuleType):
            break
        if (path := f"{path}.{name}") in MODULES:
            value = importlib.import_module(path)
        elif name in getattr(value, "__all__", ()):
            value = getattr(value, name)
        else:
            return name == "__all__"
    return True


def uses(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Each line's dotted names, with the script's own aliases for them resolved."""
    bound = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                bound[alias.asname or alias.name] = prefix + alias.name
                yield node.lineno, prefix + alias.name
    for node in ast.walk(tree):
        match node:
            case ast.Attribute():
                root, _, rest = ast.unparse(node).partition(".")
                if root in bound or root == "jaxdef":
                    yield node.lineno, f"{bound.get(root, root)}.{rest}"
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ):
                yield node.lineno, name


def faults(source: str) -> list[tuple[int, str]]:
    # A longer expression, such as a call's attribute, is judged by the dotted name inside it.
    names = {x for x in uses(ast.parse(source)) if all(map(_is_word, x[1].split(".")))}
    return sorted((line, name) for line, name in names if not is_public(name))


def _is_word(part: str) -> bool:
    return part.isidentifier() or part == "*"


if __name__ == "__main__":
    found = [
        f"{path}:{line}: {name} is not public"
        for folder in sys.argv[1:]
        for path in sorted(Path(folder).rglob("*.py"))
        if path != EXEMPT
        for line, name in faults(path.read_text(encoding="utf-8"))
    ]
    sys.exit("\n".join(found) or None)
