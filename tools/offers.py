"""A contract for import-linter: a package's modules are its own, unless it offers them.

A package offers what its `__init__.py` exports, and the modules that are named there in `_OFFERS`.
They are named and not imported, so that `import batchkit` loads only what a program uses.
"""

import ast
from pathlib import Path

from importlinter import Contract, ContractCheck, output

ROOT = Path(__file__).parent.parent / "batchkit"


def offers(package: str) -> set[str]:
    for node in ast.parse((ROOT / package / "__init__.py").read_text()).body:
        match node:
            case ast.Assign([ast.Name("_OFFERS")], value):
                return set(ast.literal_eval(value).split())
    return set()


def crossings(graph):
    """Each import of another package's private module: the importer, the package and the module."""
    for importer in sorted(graph.modules - {"batchkit"}):
        for imported in sorted(graph.find_modules_directly_imported_by(importer)):
            _, package, module, *_ = *imported.split("."), "", ""
            if module.startswith("_") and package != importer.split(".")[1]:
                yield importer, package, module


class Offers(Contract):
    def check(self, graph, verbose):
        found = [entry for entry in crossings(graph) if entry[2] not in offers(entry[1])]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for importer, package, module in check.metadata["found"]:
            output.print_error(f"{importer} imports {module}, which {package} does not offer.")
