"""The kernel for JAX's random bits (Threefry-2x32; Salmon et al., 2011), bit for bit.

On a CPU, XLA turns each draw into a loop, which takes longer to compile than a network's layers.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.libraries import Function
from jaxdef.compiler.kernels.llvm_builder import Value
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.plan import NO_TABLE, Partial, Plan, split
from jaxdef.compiler.kernels.runtime import Driver, load_record

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


class _Task(NamedTuple):
    """A run of keys."""

    first_key: Any
    keys: Any


def _hash(first: Value, second: Value, counter: Value) -> tuple[Value, Value]:
    """Threefry's 20 rounds on the counter (0, `counter`), with the key (`first`, `second`)."""
    keys = first, second, first.apply("xor", "", second).apply("xor", "", _PARITY)
    a, b = first, counter + second
    for turn in range(5):
        for bits in _ROTATIONS[turn % 2]:
            a = a + b
            b = b.intrinsic("fshl", b, bits).apply("xor", "", a)
        a, b = a + keys[(turn + 1) % 3], b + keys[(turn + 2) % 3] + (turn + 1)
    return a, b


@functools.cache
def _generate(width: int, new_keys: bool) -> Function:
    """Generate the driver. Its sources are the keys, and the first counter for each key.

    The header's `channels` is the number of draws for each key. With `new_keys` a draw is both
    words of the hash, as in `split` and `fold_in`. Otherwise it is their XOR, as in `bits`.
    """
    driver = Driver(width)
    code, task, count = driver.code, load_record(_Task, driver.task), driver.header.channels
    keys, starts, output = (driver.buffers[i].at("i32") for i in (2, 3, 4))
    with code.loop(task.first_key, task.first_key + task.keys) as key:
        words = keys[key * 2], keys[key * 2 + 1], starts[key]
        first, second, start = (x.cast("trunc", "i32") for x in words)
        if new_keys:
            with code.loop(0, count) as draw:
                place = output + (key * count + draw) * 2
                place[0], place[1] = _hash(first, second, start + draw.cast("trunc", "i32"))
        else:
            first, second, start = first.splat(), second.splat(), start.splat()
            for draw, mask in code.vectors(count):
                counters = start + draw.cast("trunc", "i32").splat() + code.iota()
                a, b = _hash(first, second, counters)
                (output + key * count + draw).store(a.apply("xor", "", b), mask)
    return code.finish()


def plan(machine: Machine, keys: int, count: int, new_keys: bool) -> Plan:
    """Plan `count` draws from each of `keys` keys."""
    return Plan(
        driver=Partial(_generate, (machine.width, new_keys)),
        table=NO_TABLE,
        pack=None,
        tasks=np.array(split(keys, machine.threads)),
        scratch=1,
        zeros=0,
        work=80 * keys * count / machine.width,
    )
