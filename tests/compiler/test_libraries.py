"""Generated functions are compiled together, and can be loaded in any mixture."""

import ctypes

import numpy as np

from jaxdef.compiler.kernels import libraries
from jaxdef.compiler.kernels.llvm_builder import INT, POINTER, Code
from tests.compiler.support import needs_kernels

pytestmark = needs_kernels


def adding(amount, *callees):
    code = Code(1, POINTER)
    cell = code.arguments[0].at(INT)
    for callee in callees:
        code.call(callee, POINTER, cell)
    cell[0] = cell[0] + amount
    return code.finish()


def total(function):
    cell = np.zeros(1, np.int64)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(libraries.address_of(function.name))(cell.ctypes.data)
    return cell[0]


def test_only_what_is_missing_is_compiled_and_its_callees_are_exported_first():
    inner, unrelated = adding(1), adding(2)
    middle = adding(10, inner)
    outer = adding(100, middle, inner)
    for functions in ([inner], [unrelated], [outer, middle]):
        libraries.compile_functions(functions)
    assert total(outer) == 112
    names = [x.names for x in libraries.needed_for([outer.name])]
    assert names == [(inner.name,), (middle.name, outer.name)]


def test_another_process_may_have_compiled_a_loaded_function_too():
    shared = adding(3)
    ours, theirs = adding(30, shared), adding(300, shared)
    libraries.compile_functions([ours])
    libraries.load(libraries._translate([shared, theirs]))
    assert (total(shared), total(ours), total(theirs)) == (3, 33, 303)
