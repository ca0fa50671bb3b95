"""Every public name says what it takes and gives, and its example runs."""

import doctest
import importlib
import inspect
import re
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdef

METHODS = ("jaxdef.attacks", "jaxdef.defenses", "jaxdef.detectors")
MODULES = ("jaxdef", *METHODS, "jaxdef.testing", "jaxdef.studies")
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in getattr(module, "__all__", ())
    if inspect.isclass(getattr(module, name)) or inspect.isroutine(getattr(module, name))
}
# Building blocks and methods of our own, which have no paper to cite.
OUR_OWN = {
    *("Adaptive", "Auto", "Cascade"),
    *("Ensemble", "Guard", "Preprocess", "Subset"),
    *("Activations", "FittedDetector", "Layers", "Method", "MRD", "mixed_triples"),
}


def section(value, title):
    found = re.search(rf"^{title}s?:\n((?:(?: .*)?\n)+)", f"{own_doc(value)}\n", re.MULTILINE)
    return found[1] if found else ""


def own_doc(value):
    return inspect.cleandoc(value.__doc__ or "")


def members(value):
    """A class's own public methods and properties."""
    if not inspect.isclass(value):
        return {}
    kinds = property | cached_property | classmethod | staticmethod
    return {
        name: getattr(value, name)
        for name, member in vars(value).items()
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, kinds))
    }


def undocumented_arguments(value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        return []
    sources = value.__mro__ if inspect.isclass(value) else [value]
    entries = re.findall(r"^    ([*\w, ]+):", "".join(section(x, "Arg") for x in sources), re.M)
    documented = {"self", *re.findall(r"\w+", " ".join(entries))}
    names = inspect.signature(value).parameters
    return [name for name in names if not name.startswith("_") and name not in documented]


def call_faults(value):
    faults = [f"`{name}` is not under Args:" for name in undocumented_arguments(value)]
    gives = not inspect.isclass(value) and inspect.signature(value).return_annotation
    if gives not in (False, None, "None") and not section(value, "(?:Return|Yield)"):
        faults.append("no Returns:")
    return faults


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_is_whole(name):
    value = PUBLIC[name]
    module, _, short = name.rpartition(".")
    faults = call_faults(value)
    example = section(value, "Example")
    points = inspect.isclass(value) and re.search(r"See `[\w.]+`", example or own_doc(value))
    if ">>>" not in example and not points:
        faults.append("no Example: with >>>")
    if module in METHODS and short not in OUR_OWN and not section(value, "Reference"):
        faults.append("no Reference:")
    for member, method in members(value).items():
        if callable(method) and not any(hasattr(base, member) for base in value.__bases__):
            faults += [f"{member}: {fault}" for fault in call_faults(method)]
    assert not faults


def examples_of(value):
    return [doc for x in (value, *members(value).values()) if ">>>" in (doc := own_doc(x))]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if examples_of(value)])
def test_the_example_runs(name, network, sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = sample.test[:16]
    for text in examples_of(PUBLIC[name]):
        scope = {"jaxdef": jaxdef, "jax": jax, "jnp": jnp, "np": np, "__name__": "example"}
        scope |= {"model": network, "train": sample.train[:512]}
        scope |= {"images": test.images, "labels": test.labels.copy()}
        case, said = doctest.DocTestParser().get_doctest(text, scope, name, None, None), []
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        result = doctest.DocTestRunner(verbose=False, optionflags=flags).run(case, out=said.append)
        assert result.attempted and not result.failed, "".join(said)
