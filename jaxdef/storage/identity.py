"""A digest of any Python object: its values, and the code that it may run.

This is for what cannot be traced, such as a trainer or a PyTorch module that branches on its input.
jaxdef's code is named by its modules. A user's code is read from the live objects, since a
notebook has no file, and followed through its globals and closures. What cannot be seen is
reported, and never passed over.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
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
from jaxdef.storage.bytecode import Code, closure_of, read_code, seed_calls
from jaxdef.storage.codec import class_when_loaded, is_key
from jaxdef.storage.contents import UnidentifiedError, contents_of, is_from, is_module
from jaxdef.storage.digests import (
    digest_of_array,
    digest_of_file,
    digest_of_package,
    digest_of_text,
    is_installed,
)

_PLAIN = frozenset((type(None), bool, int, float, complex, bytes, range, slice, type(...)))
# These import nearly everything, so their functions are followed one by one, as a user's are.
_PROTOCOLS = "jaxdef.studies", "jaxdef.evaluation"
_DYNAMIC = frozenset(("eval", "exec", "globals", "__import__"))
_LONGEST_PATH = 1024
_BOUND_IN_C = types.BuiltinMethodType, types.MethodWrapperType
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

Owner = Literal["user", "protocol", "jaxdef", "library"]


def _is_importable(item: Any, module: str) -> bool:
    name = getattr(item, "__qualname__", None) or getattr(item, "__name__", None)
    found: Any = sys.modules.get(module)
    for step in name.split(".") if isinstance(name, str) else ():
        found = getattr(found, step, None)
    return found is item


class Identity:
    """Hashes objects' contents, memoised by `id()`. Make a new one once an object may have changed.

    Args:
        stand_in: gives what is to be hashed in an object's place, or None for the object itself.
    """

    def __init__(self, stand_in: Callable[[Any], Any] = lambda item: None) -> None:
        self._stand_in = stand_in
        self.modules: set[str] = set()
        """jaxdef's, whose code the digests leave out."""
        self.unidentified: list[str] = []
        self.meets_users_code = False
        self.models: list[Any] = []
        """The functions and modules that were met, and that are not parts of a module."""
        self._seen: dict[int, tuple[Any, str]] = {}
        self._path: dict[int, int] = {}
        # Objects that refer back to one on the path, with how far back, until that one is done.
        self._in_cycle: dict[int, int] = {}
        self._reach = self._in_users = self._in_modules = 0
        self._names: set[str] = set()
        self._installed = functools.cache(is_installed)

    def by_digest(self) -> dict[str, Any]:
        return {digest: item for item, digest in self._seen.values()}

    def of(self, item: Any) -> str:
        kind, address = type(item), id(item)
        if kind in _PLAIN:
            return repr(item)
        if kind is str:
            may_be_file = self._in_users and "." in item and len(item) < _LONGEST_PATH
            return repr(item) + (digest_of_file(item) if may_be_file else "")
        if address in self._path:
            self._reach = min(self._reach, self._path[address])
            return f"back {len(self._path) - self._path[address]}"
        if address in self._seen:
            self._reach = min(self._reach, self._in_cycle.get(address, self._reach))
            return self._seen[address][1]

        outer, depth, earlier = self._reach, len(self._path), len(self._in_cycle)
        self._path[address] = self._reach = depth
        try:
            digest = digest_of_text("\n".join(self._describe(item)))
        except Exception as error:  # A user's object may raise anything, when it is looked at.
            known = isinstance(error, UnidentifiedError)
            self.unidentified.append(
                str(error) if known else f"a {kind.__name__} ({cause_of(error)})"
            )
            digest = f"unidentified {address}"
        del self._path[address]
        self._seen[address] = item, digest
        if self._reach < depth:
            self._in_cycle[address] = self._reach
        else:
            while len(self._in_cycle) > earlier:
                place, (member, _) = len(self._in_cycle) - earlier, self._in_cycle.popitem()
                self._seen[member] = self._seen[member][0], digest_of_text(f"{digest} {place}")
        self._reach = min(outer, self._reach)
        return digest

    def _owner(self, module: Any) -> Owner:
        package = module.partition(".")[0] if isinstance(module, str) else "__main__"
        if package == "jaxdef":
            return "protocol" if module.startswith(_PROTOCOLS) else "jaxdef"
        return "library" if self._installed(package) else "user"

    def _home(self, module: str) -> str:
        if self._owner(module) == "library":
            return digest_of_package(module.partition(".")[0])
        self.modules.add(module)
        return ""

    @contextlib.contextmanager
    def _within(self, is_users: bool, is_a_module: bool = False) -> Iterator[None]:
        self._in_users += is_users
        self._in_modules += is_a_module
        try:
            yield
        finally:
            self._in_users -= is_users
            self._in_modules -= is_a_module

    def _describe(self, item: Any) -> list[str]:
        """A tree must have the digest that it will have once it has been stored and read."""
        kind = type(item)
        if (other := self._stand_in(item)) is not None:
            return ["stand-in", self.of(other)]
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
            return [
                kind.__name__,
                *(entries if kind is dict and self._in_users else sorted(entries)),
            ]
        if isinstance(item, Pytree):
            return self._pytree(item)
        if isinstance(item, PurePath):
            return ["path", str(item), digest_of_file(item)]
        if isinstance(item, types.ModuleType):
            return self._module(item, None)
        if callable(item) and not isinstance(item, type) and not self._in_modules:
            self.models.append(item)
        home = getattr(item, "__module__", None)
        if self._owner(home) in ("jaxdef", "library") and _is_importable(item, str(home)):
            return [str(home), getattr(item, "__qualname__", item.__name__), self._home(str(home))]
        if isinstance(item, types.FunctionType):
            return self._function(item)
        if isinstance(item, type):
            return self._class(item)
        if kind.__module__ == "jaxdef.storage.stages":
            return []
        with self._within(not is_built_in(kind), is_module(item)):
            return [self.of(kind), *map(self.of, contents_of(item))]

    def _pytree(self, node: Pytree) -> list[str]:
        kind, fields = class_when_loaded(node), dict(sorted(vars(node).items()))
        if is_from("jaxdef.adapters.black_box", "BlackBox", node):
            # What runs outside this process is known only by the version that it declares.
            if not fields["version"]:
                raise UnidentifiedError("a BlackBox with no version")
            fields["function"] = getattr(fields["function"], "__name__", "")
        with self._within(not is_built_in(kind)):
            return [self.of(kind), *(f"{name}={self.of(x)}" for name, x in fields.items())]

    def _class(self, kind: type) -> list[str]:
        if kind.__flags__ & _WRITTEN_IN_C:
            return [kind.__module__, kind.__qualname__, self._home(kind.__module__)]
        is_users = self._owner(kind.__module__) == "user"
        self.meets_users_code |= is_users
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if name not in ("__repr__", "_abc_impl", "__wrapped__")
            and (callable(member) or isinstance(member, classmethod) or not name.startswith("__"))
        }
        with self._within(is_users, True):
            return [kind.__name__, self.of(kind.__bases__), *map(self.of, members.items())]

    def _function(self, function: types.FunctionType) -> list[str]:
        found = self._code(function)
        with self._within(self._owner_of(function) != "protocol"):
            return [*found, *map(self.of, closure_of(function)), self.of(vars(function))]

    def _owner_of(self, function: types.FunctionType) -> Owner:
        """By its globals, since a wrapper takes the `__module__` of what it wraps."""
        module = function.__globals__.get("__name__")
        is_loaded = getattr(sys.modules.get(module or ""), "__dict__", None) is function.__globals__
        return self._owner(module) if is_loaded else "user"

    def _code(self, function: types.FunctionType) -> list[str]:
        """A function's code, and all that it reaches by name."""
        code, owner, scope = function.__code__, self._owner_of(function), function.__globals__
        if owner in ("jaxdef", "library"):
            return [code.co_qualname, read_code(code).digest, self._home(scope["__name__"])]
        read = read_code(code)
        if owner == "protocol":
            self._names.update(read.names)
        is_generated = str(scope.get("__name__")).startswith("namedtuple_")
        self.meets_users_code |= owner == "user" and not is_generated
        if dynamic := _DYNAMIC.intersection(read.globals) - scope.keys():
            raise UnidentifiedError(f"{code.co_name}, which calls {min(dynamic)}()")
        found = [read.digest]
        with self._within(owner == "user"):
            for name in read.globals:
                value = scope.get(name)
                if isinstance(value, types.ModuleType) and not self._is_passed(value, name, read):
                    found += self._module(value, read)
                else:
                    found.append(self.of(value))
            for name, dots in read.imports:
                found += self._import("." * dots + name, scope.get("__package__"), read)
        return found + (self._surroundings(code, read, scope) if owner == "user" else [])

    def _is_passed(self, module: types.ModuleType, name: str, read: Code) -> bool:
        """Whether the code hands a user's module on, so that any of its members may be read."""
        return name in read.passed and self._owner(module.__name__) == "user"

    def _surroundings(self, code: types.CodeType, read: Code, scope: dict) -> list[str]:
        """The files and the environment's variables that a function names, and global seeds."""
        if "import_module" in read.names:
            raise UnidentifiedError(f"{code.co_name}, which calls import_module()")
        names = [x for x in read.texts if "." in x and len(x) < _LONGEST_PATH]
        folders = Path(), Path(code.co_filename).parent
        files = [digest_of_file(folder / name) for name in names for folder in folders]
        texts = [*read.texts, *(x for x in map(scope.get, read.globals) if isinstance(x, str))]
        asked = texts if {"environ", "getenv"}.intersection(read.names) else ()
        seeds = [[call, *(self.of(scope.get(x)) for x in used)] for call, used in seed_calls(code)]
        return [*filter(None, files), *(repr(os.environ.get(x)) for x in asked), *map(repr, seeds)]

    def _import(self, name: str, package: str | None, read: Code) -> list[str]:
        name = importlib.util.resolve_name(name, package)
        if self._owner(name) == "library":
            return [self._home(name)]
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError:
            return ["missing"]
        for part in read.names if hasattr(module, "__path__") else ():  # from package import part
            with contextlib.suppress(ImportError):
                if not hasattr(module, part):
                    importlib.import_module(f"{name}.{part}")
        if self._is_passed(module, name, read):
            return [self.of(module)]
        return self._module(module, read)

    def _module(
        self, module: types.ModuleType, read: Code | None, outer: tuple[Any, ...] = ()
    ) -> list[str]:
        """Only the members that the code names, if it can reach no others."""
        owner = self._owner(name := module.__name__)
        if owner == "library":
            return [name, self._home(name)]
        if read is None or {"getattr", "vars"}.intersection(read.globals):
            if owner != "user":
                return [name, self._home("jaxdef._api" if name == "jaxdef" else name)]
            if read is not None:
                return [self.of(module)]
            with self._within(True):
                return [self.of(x) for x in vars(module).items() if not x[0].startswith("__")]
        found = []
        for attribute in read.names:
            member = getattr(module, attribute, None)
            if not isinstance(member, types.ModuleType) or self._is_passed(member, attribute, read):
                found.append(self.of(member))
            elif member not in (module, *outer):
                found += self._module(member, read, (module, *outer))
        return found

    def of_code(self, compute: Any) -> str:
        """What a closure of jaxdef's runs, but not the values that it has captured.

        Of a study that it has captured, only the methods that it names count.
        """
        found: set[str] = set()
        waiting, owners, done = [compute], list[Any](), {}
        followed: set[tuple[int, str]] = set()
        while waiting:
            if id(item := waiting.pop()) not in done:
                done[id(item)] = item
                if isinstance(item, functools.partial):
                    waiting += item.func, *item.args, *item.keywords.values()
                elif isinstance(item, types.MethodType | property | functools.cached_property):
                    waiting += contents_of(item)
                elif isinstance(item, staticmethod | classmethod):
                    waiting.append(item.__func__)
                elif isinstance(item, Pytree):
                    found.update(map(self.of, _classes_in(item)))
                elif self._owner(type(item).__module__) == "protocol":
                    owners.append(item)
                elif inspect.isfunction(item) and self._owner_of(item) == "protocol":
                    found.add("".join(self._code(item)))
                    waiting += closure_of(item)
                elif callable(item) and not isinstance(item, _BOUND_IN_C):
                    found.add(self.of(item))
            if not waiting:
                named = [(x, y) for x in owners for y in self._names if (id(x), y) not in followed]
                followed.update((id(x), y) for x, y in named)
                waiting = [x for owner, name in named if (x := _member(owner, name)) is not None]
        return digest_of_text("".join(sorted(found)))


def _member(owner: Any, name: str) -> Any:
    """A cached property's code, and not the value that it may have left."""
    found = inspect.getattr_static(type(owner), name, None)
    if isinstance(found, functools.cached_property | property):
        return found
    return getattr(owner, name, None)


def _classes_in(tree: Any) -> Iterator[type]:
    """jaxdef's own. A user's class is among the stage's inputs, which have been identified."""
    ours = (x for x in nodes_of(tree) if isinstance(x, Pytree) and is_built_in(type(x)))
    return map(class_when_loaded, ours)
