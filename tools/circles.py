"""A contract for import-linter: no modules import each other in a circle.

Imports inside functions count, and so do those under `TYPE_CHECKING`: they cost nothing to run,
but a reader must still know both modules to understand either. The linter's own `acyclic_siblings`
would miss a circle through a package's `__init__.py`, and it takes a subpackage for one module.
"""

import graphlib

from importlinter import Contract, ContractCheck, output


class NoCircles(Contract):
    def check(self, graph, verbose):
        imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(reversed(check.metadata["circle"])))
