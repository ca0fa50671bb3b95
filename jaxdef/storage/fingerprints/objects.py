"""Fingerprints any Python object: its values, and the code that it may run.

This serves what cannot be traced, such as a trainer, or a module that branches on its input.
How a piece of code is hashed depends on its owner:

- A user's code is hashed by its bytecode, and followed through its globals, closures, defaults,
  base classes and imports. Files and environment variables that it names in full count by their
  contents, and so does a call such as `np.random.seed(SEED)` in the same file.
- jaxdef's protocols (`PROTOCOL_PACKAGES`) are followed function by function in the same way.
- The rest of jaxdef is hashed by name only. Its modules are collected in `Identity.modules`, for
  `sources` to hash.
- An installed library is hashed by its source files, apart from the numerical frameworks.

A fingerprint does not show the state of a global random generator, a file whose path is computed at
run time, a folder's contents or a remote service. It changes with Python's minor version, as
bytecode does. An object that cannot be inspected at all, such as an open file, a generator or code
that calls `eval`, is listed in `Identity.unidentified` and never silently skipped.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, Literal

import jax
import numpy as np

from jaxdef.core.errors import cause_of
from jaxdef.core.pytree import Pytree, is_built_in, nodes_of
from jaxdef.storage.checkpoints.codec import class_when_loaded, is_key
from jaxdef.storage.fingerprints.bytecode import Code, closure_of, read_code, seed_calls
from jaxdef.storage.fingerprints.contents import (
    ChoosesFingerprint,
    UnidentifiedError,
    contents_of,
    is_module,
)
from jaxdef.storage.fingerprints.digests import (
    digest_of_array,
    digest_of_file,
    digest_of_package,
    digest_of_text,
    is_installed,
)

_HASHED_BY_REPR = frozenset((type(None), bool, int, float, complex, bytes, range, slice, type(...)))
# These packages import nearly all of jaxdef, so hashing their modules would make every stage depend
# on everything. Their functions are followed one by one instead, as a user's are.
PROTOCOL_PACKAGES = "jaxdef.studies", "jaxdef.evaluation"
_DYNAMIC_LOOKUPS = frozenset(("eval", "exec", "globals", "__import__"))
_LONGEST_PATH = 1024
_BOUND_IN_C = types.BuiltinMethodType, types.MethodWrapperType
_FUNCTION_WRAPPERS = (
    types.MethodType,
    property,
    functools.cached_property,
    staticmethod,
    classmethod,
)
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

Owner = Literal["user", "protocol", "jaxdef", "library"]


def _is_importable(item: Any, module: str) -> bool:
    """Whether the item is what its own name gives in `module`, as a closure or a lambda is not."""
    name = getattr(item, "__qualname__", None) or getattr(item, "__name__", None)
    found: Any = sys.modules.get(module)
    for step in name.split(".") if isinstance(name, str) else ():
        found = getattr(found, step, None)
    return found is item


class Identity:
    """Hashes objects' contents, memoised by `id()`. Make a new one once an object may have changed.

    Args:
        substitute: gives what is to be hashed in an object's place, or None for the object itself.

    Attributes:
        modules: the jaxdef modules that were reached. Their code is not part of the digests.
        unidentified: a description of each object that could not be inspected. If there is any,
            equal digests prove nothing.
        meets_users_code: whether a user's function or class was reached.
        models: the callables that were reached outside any class or neural-network module.
    """

    def __init__(self, substitute: Callable[[Any], Any] = lambda item: None) -> None:
        self._substitute = substitute
        self.modules: set[str] = set()
        self.unidentified: list[str] = []
        self.meets_users_code = False
        self.models: list[Any] = []
        # Each object is kept beside its digest, so that its id is not reused.
        self._seen: dict[int, tuple[Any, str]] = {}
        # The depth of each object that is being hashed now, by its id.
        self._stack: dict[int, int] = {}
        # The least depth on the stack that the current object, or a part of it, refers back to.
        self._lowest_back_reference = 0
        # That depth, for each finished object whose reference cycle is still being hashed.
        self._in_cycle: dict[int, int] = {}
        # How many of the objects on the stack are a user's, and how many are classes or modules.
        self._user_depth = 0
        self._module_depth = 0
        # The global and attribute names that the protocol functions seen so far use.
        self._protocol_names: set[str] = set()
        self._installed = functools.cache(is_installed)

    def by_digest(self) -> dict[str, Any]:
        """Every object that has been hashed so far, other than plain values."""
        return {digest: item for item, digest in self._seen.values()}

    def of(self, item: Any) -> str:
        """The item's fingerprint, which is the same in any process."""
        kind, address = type(item), id(item)
        if kind in _HASHED_BY_REPR:
            return repr(item)
        if kind is str:
            may_be_file = self._user_depth and "." in item and len(item) < _LONGEST_PATH
            return repr(item) + (digest_of_file(item) if may_be_file else "")
        if address in self._stack:
            self._refer_back_to(self._stack[address])
            return f"back {len(self._stack) - self._stack[address]}"
        if address in self._seen:
            if address in self._in_cycle:
                self._refer_back_to(self._in_cycle[address])
            return self._seen[address][1]
        return self._hash_new(item)

    def _refer_back_to(self, depth: int) -> None:
        self._lowest_back_reference = min(self._lowest_back_reference, depth)

    def _hash_new(self, item: Any) -> str:
        """Hash an object for the first time. Cycles are tracked as in Tarjan's algorithm."""
        address, depth = id(item), len(self._stack)
        outer_back_reference, cycle_start = self._lowest_back_reference, len(self._in_cycle)
        self._stack[address] = self._lowest_back_reference = depth
        try:
            digest = digest_of_text("\n".join(self._describe(item)))
        except UnidentifiedError as error:
            self.unidentified.append(str(error))
            digest = f"unidentified {address}"
        except Exception as error:  # Inspecting a user's object may raise anything.
            self.unidentified.append(f"a {type(item).__name__} ({cause_of(error)})")
            digest = f"unidentified {address}"
        del self._stack[address]
        self._seen[address] = item, digest
        if self._lowest_back_reference < depth:
            self._in_cycle[address] = self._lowest_back_reference
        else:
            self._close_cycle(digest, cycle_start)
        self._refer_back_to(outer_back_reference)
        return digest

    def _close_cycle(self, root_digest: str, start: int) -> None:
        """Derive the digests of a cycle's members from that of its root.

        Until now they held only relative back references, so members of different cycles could
        have been equal.
        """
        while len(self._in_cycle) > start:
            place = len(self._in_cycle) - start
            address, _ = self._in_cycle.popitem()
            member, _ = self._seen[address]
            self._seen[address] = member, digest_of_text(f"{root_digest} {place}")

    def _owner(self, module: Any) -> Owner:
        """Whose code the module of this name is."""
        package = module.partition(".")[0] if isinstance(module, str) else "__main__"
        if package == "jaxdef":
            return "protocol" if module.startswith(PROTOCOL_PACKAGES) else "jaxdef"
        return "library" if self._installed(package) else "user"

    def _module_digest(self, module: str) -> str:
        """A library's digest. A jaxdef module is only noted in `modules`, and gives ""."""
        if self._owner(module) == "library":
            return digest_of_package(module.partition(".")[0])
        self.modules.add(module)
        return ""

    @contextlib.contextmanager
    def _inside(self, is_users: bool, is_a_module: bool = False) -> Iterator[None]:
        """Note that the block hashes the parts of a user's object, or of a class or module."""
        self._user_depth += is_users
        self._module_depth += is_a_module
        try:
            yield
        finally:
            self._user_depth -= is_users
            self._module_depth -= is_a_module

    def _describe(self, item: Any) -> list[str]:
        """The lines of text whose hash is the item's digest.

        A tree must keep its digest when it is stored and read back, so that the stages after it
        keep their keys. Hence JAX and NumPy arrays count alike, as do tuples and jaxdef's named
        tuples.
        """
        kind = type(item)
        substitute = self._substitute(item)
        if substitute is not None:
            return ["substitute", self.of(substitute)]
        if isinstance(item, np.ndarray | np.generic | jax.Array) and item.dtype != object:
            if isinstance(item, jax.Array) and is_key(item):
                return [str(item.dtype), self.of(jax.random.key_data(item))]
            return [digest_of_array(np.asarray(item))]
        if kind in (tuple, list) or (isinstance(item, tuple) and is_built_in(kind)):
            return ["list" if kind is list else "tuple", *map(self.of, item)]
        if kind is dict or isinstance(item, set | frozenset):
            pairs = item.items() if kind is dict else ((x, None) for x in item)
            entries = [f"{self.of(key)}: {self.of(x)}" for key, x in pairs]
            # JAX sorts a dict's keys, but a user's code may go through them in order.
            is_ordered = kind is dict and self._user_depth
            return [kind.__name__, *(entries if is_ordered else sorted(entries))]
        if isinstance(item, Pytree):
            return self._describe_pytree(item)
        if isinstance(item, PurePath):
            return ["path", str(item), digest_of_file(item)]
        if isinstance(item, types.ModuleType):
            return self._describe_module(item, None)
        if callable(item) and not isinstance(item, type) and not self._module_depth:
            self.models.append(item)
        home = getattr(item, "__module__", None)
        if self._owner(home) in ("jaxdef", "library") and _is_importable(item, str(home)):
            name = getattr(item, "__qualname__", item.__name__)
            return [str(home), name, self._module_digest(str(home))]
        if isinstance(item, types.FunctionType):
            return self._describe_function(item)
        if isinstance(item, type):
            return self._describe_class(item)
        with self._inside(not is_built_in(kind), is_module(item)):
            return [self.of(kind), *map(self.of, contents_of(item))]

    def _describe_pytree(self, node: Pytree) -> list[str]:
        kind = class_when_loaded(node)
        fields = node._fingerprinted() if isinstance(node, ChoosesFingerprint) else vars(node)
        with self._inside(not is_built_in(kind)):
            return [self.of(kind), *(f"{name}={self.of(fields[name])}" for name in sorted(fields))]

    def _describe_class(self, kind: type) -> list[str]:
        """A class counts by its name, its bases, its methods and its class attributes."""
        if kind.__flags__ & _WRITTEN_IN_C:
            return [kind.__module__, kind.__qualname__, self._module_digest(kind.__module__)]
        is_users = self._owner(kind.__module__) == "user"
        self.meets_users_code |= is_users
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if name not in ("__repr__", "_abc_impl", "__wrapped__")
            and (callable(member) or isinstance(member, classmethod) or not name.startswith("__"))
        }
        with self._inside(is_users, is_a_module=True):
            return [kind.__name__, self.of(kind.__bases__), *map(self.of, members.items())]

    def _describe_function(self, function: types.FunctionType) -> list[str]:
        """A function counts by its code, the values that it captures, and its attributes."""
        found = self._describe_code(function)
        with self._inside(self._owner_of(function) != "protocol"):
            return [*found, *map(self.of, closure_of(function)), self.of(vars(function))]

    def _owner_of(self, function: types.FunctionType) -> Owner:
        """Judged by the function's globals, since a wrapper copies another's `__module__`."""
        module = function.__globals__.get("__name__")
        is_loaded = getattr(sys.modules.get(module or ""), "__dict__", None) is function.__globals__
        return self._owner(module) if is_loaded else "user"

    def _describe_code(self, function: types.FunctionType) -> list[str]:
        """A function's code, and all that it reaches by name."""
        code, scope = function.__code__, function.__globals__
        owner = self._owner_of(function)
        if owner in ("jaxdef", "library"):
            module_digest = self._module_digest(scope["__name__"])
            return [code.co_qualname, read_code(code).digest, module_digest]
        summary = read_code(code)
        if owner == "protocol":
            self._protocol_names.update(summary.names)
        is_generated = str(scope.get("__name__")).startswith("namedtuple_")
        self.meets_users_code |= owner == "user" and not is_generated
        dynamic = _DYNAMIC_LOOKUPS.intersection(summary.globals) - scope.keys()
        if dynamic:
            raise UnidentifiedError(f"{code.co_name}, which calls {min(dynamic)}()")
        found = [summary.digest]
        with self._inside(owner == "user"):
            for name in summary.globals:
                value: Any = scope.get(name)
                if self._counts_by_named_members(value, name, summary):
                    found += self._describe_module(value, summary)
                else:
                    found.append(self.of(value))
            for name, dots in summary.imports:
                name = importlib.util.resolve_name("." * dots + name, scope.get("__package__"))
                found += self._describe_import(name, owner, summary)
        if owner == "user":
            found += self._external_inputs(code, summary, scope)
        return found

    def _counts_by_named_members(self, value: Any, name: str, summary: Code) -> bool:
        """Whether `value` is a module of which only the members that the code names matter.

        That is not so if the code passes a user's module around, since any member may then be read.
        """
        if not isinstance(value, types.ModuleType):
            return False
        return not (name in summary.passed and self._owner(value.__name__) == "user")

    def _external_inputs(self, code: types.CodeType, summary: Code, scope: dict) -> list[str]:
        """The files and environment variables that a user's function names, and global seeds."""
        if "import_module" in summary.names:
            raise UnidentifiedError(f"{code.co_name}, which calls import_module()")
        names = [x for x in summary.strings if "." in x and len(x) < _LONGEST_PATH]
        folders = Path(), Path(code.co_filename).parent
        files = [digest_of_file(folder / name) for name in names for folder in folders]
        variables = []
        if {"environ", "getenv"}.intersection(summary.names):
            global_strings = (x for x in map(scope.get, summary.globals) if isinstance(x, str))
            variables = [os.environ.get(name) for name in (*summary.strings, *global_strings)]
        seeds = [[call, *(self.of(scope.get(x)) for x in used)] for call, used in seed_calls(code)]
        return [*filter(None, files), *map(repr, variables), *map(repr, seeds)]

    def _describe_import(self, name: str, importer: Owner, summary: Code) -> list[str]:
        """What an import statement inside a function brings in."""
        if self._owner(name) == "library":
            return [self._module_digest(name)]
        if (importer, self._owner(name)) == ("protocol", "jaxdef"):
            # Note the module without running it: the import was put off because it is slow.
            self.modules.update([name, *(f"{name}.{part}" for part in summary.names)])
            return [name]
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError:
            return ["missing"]
        if hasattr(module, "__path__"):  # `from package import part` may name a submodule.
            for part in summary.names:
                with contextlib.suppress(ImportError):
                    if not hasattr(module, part):
                        importlib.import_module(f"{name}.{part}")
        if not self._counts_by_named_members(module, name, summary):
            return [self.of(module)]
        return self._describe_module(module, summary)

    def _describe_module(
        self, module: types.ModuleType, summary: Code | None, outer: tuple[Any, ...] = ()
    ) -> list[str]:
        """A module counts by the members that the code in `summary` names.

        All members count if there is no such code, or if it uses `getattr` or `vars`. `outer` holds
        the modules through which this one was reached, to stop at circular imports.
        """
        name = module.__name__
        owner = self._owner(name)
        if owner == "library":
            return [name, self._module_digest(name)]
        if summary is None or {"getattr", "vars"}.intersection(summary.globals):
            if owner != "user":
                # `jaxdef` itself imports its public names lazily, from `jaxdef._api`.
                return [name, self._module_digest("jaxdef._api" if name == "jaxdef" else name)]
            if summary is not None:
                return [self.of(module)]
            with self._inside(is_users=True):
                return [self.of(x) for x in vars(module).items() if not x[0].startswith("__")]
        found = []
        for attribute in summary.names:
            member: Any = getattr(module, attribute, None)
            if not self._counts_by_named_members(member, attribute, summary):
                found.append(self.of(member))
            elif member not in (module, *outer):
                found += self._describe_module(member, summary, (module, *outer))
        return found

    def of_code(self, compute: Any) -> str:
        """Hash the code that a protocol's closure runs, but not the values that it has captured.

        The caller lists the values that matter as the stage's inputs. If the closure has captured
        a protocol's object, such as a study, only the members that the code names are followed.
        """
        digests: set[str] = set()
        protocol_objects: list[Any] = []
        visited: dict[int, Any] = {}  # Keeps each object alive, so that its id is not reused.
        followed: set[tuple[int, str]] = set()
        waiting = [compute]
        while waiting:
            item = waiting.pop()
            if id(item) not in visited:
                visited[id(item)] = item
                if isinstance(item, functools.partial):
                    waiting += [item.func, *item.args, *item.keywords.values()]
                elif isinstance(item, _FUNCTION_WRAPPERS):
                    waiting += contents_of(item)
                elif isinstance(item, Pytree):
                    digests.update(map(self.of, _built_in_classes_in(item)))
                elif self._owner(type(item).__module__) == "protocol":
                    protocol_objects.append(item)
                elif inspect.isfunction(item) and self._owner_of(item) == "protocol":
                    digests.add("".join(self._describe_code(item)))
                    waiting += closure_of(item)
                elif callable(item) and not isinstance(item, _BOUND_IN_C):
                    digests.add(self.of(item))
            if not waiting:
                waiting = self._newly_named_members(protocol_objects, followed)
        return digest_of_text("".join(sorted(digests)))

    def _newly_named_members(self, objects: list[Any], followed: set[tuple[int, str]]) -> list[Any]:
        """The objects' members that protocol code has named, less those that are in `followed`."""
        members = []
        for owner, name in itertools.product(objects, self._protocol_names):
            if (id(owner), name) not in followed:
                followed.add((id(owner), name))
                members.append(_member(owner, name))
        return [member for member in members if member is not None]


def _member(owner: Any, name: str) -> Any:
    """An attribute. For a property it is the property itself, which is not evaluated."""
    found = inspect.getattr_static(type(owner), name, None)
    if isinstance(found, functools.cached_property | property):
        return found
    return getattr(owner, name, None)


def _built_in_classes_in(tree: Any) -> Iterator[type]:
    """jaxdef's classes in a tree. A user's are already hashed among the stage's inputs."""
    ours = (x for x in nodes_of(tree) if isinstance(x, Pytree) and is_built_in(type(x)))
    return map(class_when_loaded, ours)
