"""A stage's key changes with anything that may change its result, and with nothing else."""

import ast
import functools
import io
import os
import runpy
import shutil
import subprocess
import sys
import threading
import tokenize
from pathlib import Path

import numpy as np
import pytest

import jaxdef
from jaxdef import attacks
from jaxdef.storage.cache.stages import Stages
from jaxdef.storage.fingerprints import sources
from jaxdef.storage.fingerprints.objects import PROTOCOL_PACKAGES, Identity

PACKAGE = Path(jaxdef.__file__).parent

USERS_FILE = '''
import functools, typing
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax
from flax import nnx
import jaxdef

SCALE, TABLE, KINDS = 2.0, {"gain": np.ones(3), "other": 1}, {"a", "b", "c"}

def helper(x):
    """Old words."""
    return x * SCALE * TABLE["gain"] if "a" in KINDS else helper(x)  # Old comment.

def unused():
    return 1

class Base(jaxdef.Transform):
    power = 1.5
    def squash(self, x):
        return jnp.tanh(x) ** self.power

class Mine(Base):
    shift: float
    size: int = jaxdef.static(default=3)
    def __call__(self, key, images):
        return helper(super().squash(images)) + self.shift

def closure(factor):
    return lambda x: helper(x) * factor

class Linen(nn.Module):
    width: int = 4
    act: typing.Callable = nn.relu
    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.width)(self.act(helper(x)))

class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.layer, self.drop = nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.25, rngs=rngs)
    def __call__(self, x):
        return self.drop(self.layer(helper(x)))

def trainer(images, rate, optimizer=optax.sgd(0.125)):
    return helper(images)

PARTS = {
    "transform": jaxdef.defenses.Preprocess(Mine(0.5), closure(7)),
    "closure": jaxdef.Classifier(closure(7), np.ones(2)),
    "jit": jax.jit(jax.vmap(closure(7))),
    "linen": jaxdef.Classifier(Linen().apply, {}),
    "nnx": jaxdef.defenses.Threshold(Nnx(nnx.Rngs(0)), 0.9),
    "partial": functools.partial(trainer, rate=0.01),
}
'''
EVERY = {"transform", "closure", "jit", "linen", "nnx", "partial"}


def digests(folder, source):
    (folder / "mine.py").write_text(source)
    found = {}
    for name, part in runpy.run_path(str(folder / "mine.py"))["PARTS"].items():
        identity = Identity()
        found[name] = identity.of(part)
        assert not identity.unidentified
    return found


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("Old words", "New words", set()),
        ("Old comment.\n", "New comment.\n\n\n", set()),
        ("return 1", "return 2", set()),
        ("x * SCALE", "x / SCALE", EVERY),
        ("= 2.0", "= 3.0", EVERY),
        ("np.ones(3)", "np.arange(3.0)", EVERY),
        ('"c"}', '"d"}', EVERY),
        ("closure(7)", "closure(8)", {"transform", "closure", "jit"}),
        ("jnp.tanh", "jnp.sin", {"transform"}),
        ("power = 1.5", "power = 2.5", {"transform"}),
        ("Mine(0.5)", "Mine(0.5, 5)", {"transform"}),
        ("np.ones(2)", "np.zeros(2)", {"closure"}),
        ("nn.relu", "nn.gelu", {"linen"}),
        ("Linen()", "Linen(5)", {"linen"}),
        ("Rngs(0)", "Rngs(1)", {"nnx"}),
        ("0.25", "0.5", {"nnx"}),
        ("rate=0.01", "rate=0.02", {"partial"}),
        ("0.125", "0.5", {"partial"}),
    ],
)
def test_an_edit_changes_just_the_parts_that_reach_it(tmp_path, old, new, changed):
    assert old in USERS_FILE
    before, after = (digests(tmp_path, x) for x in (USERS_FILE, USERS_FILE.replace(old, new)))
    assert {name for name in before if before[name] != after[name]} == changed


@pytest.mark.slow
def test_a_script_in_another_process_has_the_same_digests(tmp_path):
    ending = (
        "from jaxdef.storage.fingerprints.objects import Identity\n"
        "print(*(Identity().of(x) for x in PARTS.values()))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", USERS_FILE + ending], env=environment)
    assert printed.decode().split() == list(digests(tmp_path, USERS_FILE).values())


@pytest.mark.parametrize("line", ["import beside", "from beside import gain", "import beside as b"])
def test_a_users_other_modules_and_named_files_count(tmp_path, monkeypatch, line):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = (
        f"import os\ndef f():\n {line}\n return beside.gain, open('w.txt'), os.getenv('GAIN')\n"
        "PARTS = {'f': f}"
    )
    found = []
    for gain, weights, variable in ("111", "111", "211", "221", "222"):
        sys.modules.pop("beside", None)
        (tmp_path / "beside.py").write_text(f"def gain():\n    return {gain}")
        (tmp_path / "w.txt").write_text(weights * int(weights))
        monkeypatch.setenv("GAIN", variable)
        found.append(digests(tmp_path, source)["f"])
    del sys.modules["beside"]
    assert found[0] == found[1] and len(set(found)) == 4


def test_a_pytorch_model_is_known_by_its_weights_and_hooks_and_not_by_its_use():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4096, 4))
    guarded = jaxdef.defenses.Threshold(module, 0.5)
    found = [Identity().of(guarded)]
    jaxdef.predict(guarded, np.zeros((1, 64, 64, 1), np.float32))
    assert Identity().of(guarded) == found[0]
    module[1].weight.data[2, 7] += 1  # PyTorch's own count of changes misses this.
    found.append(Identity().of(guarded))
    module.register_forward_hook(lambda module, inputs, logits: -logits)
    assert len({*found, Identity().of(guarded)}) == 3


def test_an_array_that_is_written_to_gets_a_new_digest():
    array = np.random.default_rng(0).random(50_000, np.float32)
    found = [Identity().of(array)]
    # The last flips the top bit of each 64-bit word, which cancels in a sum of words.
    for change in (np.negative, np.flip, lambda x: x * np.resize(np.float32([1, -1]), len(x))):
        array[:] = change(array)
        found.append(Identity().of(array))
        assert found[-1] == Identity().of(array.copy())
    assert len(set(found)) == 4


@pytest.mark.parametrize(
    "body",
    [
        "return helper(beside)",
        "import beside as other\n return helper(other)",
        "return [open(name) for name in ('a.txt', 'gain.txt')]",
    ],
)
def test_a_module_that_is_handed_on_counts_whole_and_so_do_files_in_a_tuple(
    tmp_path, monkeypatch, body
):
    (folder := tmp_path / "my-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = f"import beside\ndef helper(x): return x.GAIN\ndef f():\n {body}\nPARTS = {{'f': f}}"
    found = []
    for gain in "112":
        (folder / "beside.py").write_text(f"GAIN = {gain}")
        (folder / "gain.txt").write_text(gain)
        found.append(digests(folder, source)["f"])
        del sys.modules["beside"]
    assert found[0] == found[1] != found[2]


def test_members_of_different_cycles_differ():
    def ring(value):
        outer = [value]
        outer.append([outer])
        return outer

    one, two = ring(1), ring(2)
    assert Identity().of((one, two, one[1])) != Identity().of((one, two, two[1]))


def box(version):
    return jaxdef.BlackBox(lambda images, lock=threading.Condition(): images, 2, version=version)


def reused(folder, *arguments):
    (stages := Stages(folder)).run("stage", lambda *_: 0, *arguments)
    return stages.times["stage"]["reused"], stages.notes


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (box(None), "BlackBox with no version"),
        (functools.partial(next, (x for x in range(3))), "a generator"),
        (lambda name: globals()[name], "calls globals()"),
    ],
)
def test_what_cannot_be_identified_is_never_reused(tmp_path, part, cause):
    for _ in range(2):
        was_reused, (note,) = reused(tmp_path, {"deep": [part]})
        assert not was_reused and cause in note
    assert not list(tmp_path.iterdir())


def test_a_black_box_is_known_by_its_version(tmp_path):
    assert [reused(tmp_path, box(x))[0] for x in "aab"] == [False, True, False]


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Change a module in a copy of the package, as if before this process had started."""
    shutil.copytree(PACKAGE, tmp_path / "jaxdef", ignore=shutil.ignore_patterns("*.pyc", "*.npz"))
    monkeypatch.setattr(sources, "_ROOT", tmp_path)
    monkeypatch.setattr(sources, "_LOADED_AT", 2**63)

    def edit(file, text):
        path = tmp_path / "jaxdef" / file
        later = path.stat().st_mtime_ns + 1000
        path.write_text(path.read_text(encoding="utf-8") + text, encoding="utf-8")
        os.utime(path, ns=(later, later))

    return edit


def keys(folder):
    stages = Stages(folder)
    return {
        "train": stages._name("x", (), jaxdef.train),
        "rays": stages._name("x", attacks.RayS()),
        "cw": stages._name("x", attacks.CW()),
        "muldef": stages._name("x", (), jaxdef.defenses.train_muldef),
    }


@pytest.mark.parametrize(
    ("file", "text", "changed"),
    [
        ("attacks/gradient/penalty.py", "FIXED = 1\n", {"cw"}),
        ("attacks/gradient/fgsm.py", "FIXED = 1\n", {"muldef"}),
        ("training/loop.py", "FIXED = 1\n", {"train", "muldef"}),
        ("core/pytree.py", "FIXED = 1\n", {"train", "rays", "cw", "muldef"}),
        ("core/pytree.py", '# A comment.\n"""And\n\na docstring."""\n', set()),
        ("report/results.py", "FIXED = 1\n", set()),
    ],
)
def test_a_correction_changes_the_keys_of_the_stages_that_use_it(
    tmp_path, edit, file, text, changed
):
    before = keys(tmp_path)
    edit(file, text)
    assert {name for name, key in keys(tmp_path).items() if key != before[name]} == changed


def test_a_file_edited_after_its_import_does_not_lend_its_key_to_the_old_code(
    tmp_path, edit, monkeypatch
):
    edit("attacks/query/rays.py", "FIXED = 1\n")
    after_restart = keys(tmp_path)["rays"]
    changed_at = (tmp_path / "jaxdef/attacks/query/rays.py").stat().st_mtime_ns
    monkeypatch.setattr(sources, "_LOADED_AT", changed_at - 1)
    assert keys(tmp_path)["rays"] != after_restart


def test_the_packages_that_keys_treat_specially_exist():
    for package in (*sources.IGNORED_PACKAGES, *PROTOCOL_PACKAGES):
        assert (PACKAGE.parent / package.replace(".", "/") / "__init__.py").is_file()


STUDY = """
from jaxdef.attacks import RayS

def scaled(study):
    return study.part.factor() * 2

class Part:
    def factor(self):
        return 3

class Study:
    def __init__(self):
        self.part, self.done = Part(), []
    def step(self):
        return scaled(self), RayS().queries, self.__sizeof__()
    def other(self):
        return 4
    def run(self, stages):
        stages.cached("cached", (), lambda: self.step())
        stages.named(stages.name_of("named", ()), lambda: self.step())
        self.done.append(1)
"""


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [("* 2", "* 5", False), ("return 3", "return 5", False), ("return 4", "return 5", True)],
)
def test_a_studys_closure_counts_only_the_code_that_it_reaches(
    tmp_path, monkeypatch, old, new, kept
):
    for source in (STUDY, STUDY.replace(old, new)):
        module = type(sys)("jaxdef.studies.example")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
        (study := module.Study()).run(stages := Stages(tmp_path))
    assert [x["reused"] for x in stages.times.values()] == [kept, kept]
    study.run(stages := Stages(tmp_path))
    assert all(x["reused"] for x in stages.times.values())


@pytest.mark.slow
def test_the_quick_reading_of_each_module_agrees_with_pythons_parser():
    for path in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(text := path.read_text(encoding="utf-8"))))
        imports = [x for x in nodes if isinstance(x, ast.ImportFrom)]
        ours = {(x.module, y.name) for x in imports for y in x.names if x.module[:6] == "jaxdef"}
        assert {x[:2] for x in sources._parse(path, 0).imports} == ours, path
        assert not any(x.level for x in imports), path
        plain = [y.name for x in nodes if isinstance(x, ast.Import) for y in x.names]
        assert not any(name.startswith("jaxdef.") for name in plain), path

        lines = dict(enumerate(text.split("\n"), 1))
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.COMMENT:
                lines[token.start[0]] = lines[token.start[0]][: token.start[1]].rstrip()
        for node in nodes:
            if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", 0), str):
                lines |= dict.fromkeys(range(node.lineno, node.end_lineno + 1), "")
        assert sources.without_prose(text) == "\n".join(filter(str.strip, lines.values())), path
