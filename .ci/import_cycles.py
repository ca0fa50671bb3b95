"""Fails if jaxdef's modules import one another in a cycle.

Imports inside functions and under `TYPE_CHECKING` count. import-linter checks the order of the
packages, and this checks the modules within them.
"""

import graphlib
import sys

import grimp

if __name__ == "__main__":
    graph = grimp.build_graph("jaxdef", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        sys.exit("import cycle: " + " -> ".join(reversed(error.args[1])))
