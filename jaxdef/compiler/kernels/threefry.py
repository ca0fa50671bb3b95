"""JAX's random bits (Threefry-2x32; Salmon et al., 2011), bit for bit.

On a CPU, XLA makes a loop of each draw, which takes longer to compile than a network's layers.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxdef.compiler.kernels.code import Value
from jaxdef.compiler.kernels.layer import Call, Layer, split
from jaxdef.compiler.kernels.machine import Machine
from jaxdef.compiler.kernels.runtime import Driver, read

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


class _Task(NamedTuple):
    first_key: Any
    keys: Any


def _hash(first: Value, second: Value, counter: Value) -> tuple[Value, Value]:
    keys = first, second, first.apply("xor", "", second).apply("xor", "", _PARITY)
    a, b = first, counter + second
    for turn in range(5):
        for bits in _ROTATIONS[turn % 2]:
            a = a + b
            b = b.intrinsic("fshl", b, bits).apply("xor", "", a)
        a, b = a + keys[(turn + 1) % 3], b + keys[(turn + 2) % 3] + (turn + 1)
    return a, b


@functools.cache
def _compile(width: int, new_keys: bool) -> int:
    """The sources are the keys and each one's first counter. Channels are the draws of a key."""
    driver = Driver(width)
    code, task, count = driver.code, read(_Task, driver.task), driver.header.channels
    keys, starts, output = (driver.buffers[i].at("i32") for i in (2, 3, 4))
    with code.loop(task.first_key, task.first_key + task.keys) as key:
        words = [x.cast("trunc", "i32") for x in (keys[key * 2], keys[key * 2 + 1], starts[key])]
        if new_keys:
            with code.loop(0, count) as draw:
                place = output + (key * count + draw) * 2
                place[0], place[1] = _hash(*words[:2], words[2] + draw.cast("trunc", "i32"))  # type: ignore[call-arg]
        else:
            first, second, start = (x.spread() for x in words)
            for draw, mask in code.vectors(count):
                counters = start + draw.cast("trunc", "i32").spread() + code.places()
                a, b = _hash(first, second, counters)
                (output + key * count + draw).store(a.apply("xor", "", b), mask)
    return code.compile()


def plan(machine: Machine, keys: int, count: int, new_keys: bool) -> Layer:
    return Layer(
        driver=Call(_compile, (machine.width, new_keys)),
        table=Call(np.zeros, (1, np.int32)),
        pack=None,
        tasks=np.array(split(keys, machine.threads)),
        scratch=1,
        zeros=0,
        work=80 * keys * count / machine.width,
    )
