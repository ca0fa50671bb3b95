"""A defense that remembers an attacker's queries, and how its state is carried between them.

A stateful defense may sit inside others that know nothing of state, so its state cannot be an
argument. Instead a plain call starts from a fresh state, and marks both that and the final state in
the traced program with an identity primitive. `with_memory` interprets the program: it puts the
saved state in place of the fresh one, and reads the new state at the closing marks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxdef.core.defense import Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.interpreter import bodies, interpret, perform

Memory = tuple[Array, ...]
"""The arrays of all the states within one defense."""

# The mark returns its first operand. The key and images are operands too, so that `vmap` gives each
# row a state of its own whenever it maps them.
_mark = Primitive("attacker_state")
_mark.def_impl(lambda x, *_, **__: x)
_mark.def_abstract_eval(lambda x, *_, **__: x)
# Lower it to a barrier, or XLA would spend seconds folding a large fresh state into constants.
_opaque = mlir.lower_fun(lambda x, *_, **__: jax.lax.optimization_barrier(x), False)
mlir.register_lowering(_mark, _opaque)


def _mapped(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple[Array, int]:
    """The mark's rule for `vmap`: broadcast the state if only the other operands are mapped."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    state = batching.bdim_at_front(operands[0], axes[0], size)
    return _mark.bind(state, *operands[1:], **params), 0


batching.primitive_batchers[_mark] = _mapped
ad.primitive_jvps[_mark] = lambda x, tangents, **params: (_mark.bind(*x, **params), tangents[0])


def _types(state: Any) -> Any:
    """The state with each array replaced by its type and shape, as text."""
    return jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", state)


class StatefulDefense(Defense):
    """A defense that carries state from query to query, such as a history of what it was asked.

    Subclass this, and define `init` and `step`. A query attack on one image is one attacker, and
    has a state of its own. All else starts from a fresh state for each image, as a new account
    would: the clean prediction, the judge, a gradient attack, and a plain call. So does each attack
    of a cascade.

    It keeps its state within other defenses, under `jit` and `vmap` too. If a query reaches it
    several times, or as a batch, each call and each row has a state of its own. Within `lax.scan`,
    `lax.map`, `lax.cond` or a loop, a query attack is refused. Update a large state in place, with
    `.at[...].set`, and read it after writing, or XLA may copy it at each query.

    Example:
        >>> class Quota(jaxdef.StatefulDefense):
        ...     inner: jaxdef.Defense
        ...     def init(self, image_shape):
        ...         return 0
        ...     def step(self, key, asked, images):
        ...         return asked + 1, self.inner(key, images).gate(jnp.full(1, 4.5 - asked))
        >>> attack = jaxdef.attacks.Square(queries=20)
        >>> outcome = jaxdef.run(attack, Quota(model), images, labels, jaxdef.Linf(1e-4))
        >>> int(outcome.abstained_queries.max())
        15
    """

    def init(self, image_shape: tuple[int, ...]) -> Any:
        """The state for a new attacker.

        Args:
            image_shape: (height, width, channels).

        Returns:
            Any pytree of arrays, whose shapes and types stay fixed.
        """
        raise NotImplementedError

    def step(self, key: Array, state: Any, images: Array) -> tuple[Any, Verdict]:
        """Answer one query, as a pure function.

        Args:
            key: for all its randomness.
            state: as `init` or the last step left it.
            images: a batch of one image.

        Returns:
            The next state, and the verdict. A score-based attack sees the scores even of an
            abstention; make them NaN to withhold them.
        """
        raise NotImplementedError

    def _first_step(self, key: Array, images: Array) -> Verdict:
        """Answer one image from a fresh state, marking that state and the one that it leaves."""
        name = type(self).__name__
        state = jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)), self.init(images.shape[1:])
        )
        leaves, form = jax.tree.flatten(state)
        if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in leaves):
            raise InputError(f"{name}'s state holds a key; draw from step's, or keep its key_data")
        mark = partial(_mark.bind, owner=name)
        leaves = [mark(x, key, images, fresh=True) for x in leaves]
        result = self.step(key, jax.tree.unflatten(form, leaves), images)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Verdict)):
            raise InputError(f"{name}'s step must return the next state and a Verdict")
        after = jax.tree.map(jnp.asarray, result[0])
        if _types(after) != _types(state):
            raise InputError(
                f"{name}'s init gives the state {_types(state)} and its step {_types(after)}; "
                "keep the structure, shapes and types fixed"
            )
        for leaf in reversed(jax.tree.leaves(after)):  # Reversed, so the marks nest as brackets.
            mark(leaf, key, images, fresh=False)
        return result[1]

    def __call__(self, key: Array, images: Array) -> Verdict:
        if len(images) == 1:
            return self._first_step(key, images)
        verdicts = jax.vmap(self._first_step)(jax.random.split(key, len(images)), images[:, None])
        return jax.tree.map(lambda leaf: leaf[:, 0], verdicts)


def _owners(operations: Sequence[JaxprEqn]) -> list[str]:
    """The names of the stateful defenses whose marks are among these operations, at any depth."""
    found = [x.params["owner"] for x in operations if x.primitive is _mark]
    return found + [name for x in operations for body in bodies(x) for name in _owners(body.eqns)]


def keeps_state(traced: ClosedJaxpr) -> bool:
    """Whether this trace of a defense holds a stateful one."""
    return bool(_owners(traced.jaxpr.eqns))


def _refuse(owner: str, place: str) -> InputError:
    return InputError(
        f"{owner} keeps state, and is called inside {place}, where the state cannot be carried "
        "from query to query; put it outside the defense that does so"
    )


def _run(
    defense: Defense, key: Array, images: Array, recall: Callable[[int, Array], Array]
) -> tuple[Memory, Memory, Verdict]:
    """Answer one query, and return the memory before it, the memory after it, and the verdict.

    `recall` is given the number and value of each fresh array, and returns the array to use
    instead.
    """
    before: list[Array] = []
    after: dict[int, Array] = {}
    unpaired: list[tuple[int, str]] = []

    def step(operation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if operation.primitive is not _mark:
            owners = _owners([operation])
            if owners:
                raise _refuse(owners[0], f"JAX's {operation.primitive.name}")
            return perform(operation, inputs)
        if not operation.params["fresh"]:
            number, owner = unpaired.pop()
            after[number] = jnp.asarray(inputs[0])
            if after[number].shape != before[number].shape:
                raise _refuse(owner, "a vmap over its weights alone")
            return inputs[:1]
        unpaired.append((len(before), operation.params["owner"]))
        before.append(recall(len(before), jnp.asarray(inputs[0])))
        return before[-1:]

    traced, shapes = jax.make_jaxpr(lambda *x: defense(*x), return_shape=True)(key, images)
    outputs = interpret(traced, [key, images], step, lambda x: x)
    if unpaired:
        raise _refuse(unpaired[0][1], "a derivative")
    verdict = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
    return tuple(before), tuple(after[x] for x in range(len(before))), verdict


@partial(jax.jit, static_argnums=1)
def fresh_memory(defense: Defense, image_shape: tuple[int, ...]) -> Memory:
    """The memory of a new attacker. Finding it traces a query, which the compiler then drops."""
    return _run(defense, jax.random.key(0), jnp.zeros((1, *image_shape)), lambda _, x: x)[0]


def with_memory(
    defense: Defense, key: Array, memory: Memory, images: Array
) -> tuple[Memory, Verdict]:
    """One query by the attacker whose earlier ones left `memory`."""
    return _run(defense, key, images, lambda number, _: memory[number])[1:]
