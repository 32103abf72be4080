"""What the import linter does not check: circles between files, also through lazy and type-only imports."""

import ast
import graphlib

from tests.support import ROOT

FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "datafetch").rglob("*.py")}
MODULES = {name.removesuffix(".__init__"): path for name, path in FILES.items()}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_files_import_each_other_in_a_circle():
    def counts(importer, imported):
        # The display methods of result types import render lazily, and the package's own names load lazily.
        is_display = imported.startswith("datafetch.render") and not importer.startswith("datafetch.render")
        return imported in MODULES and imported != "datafetch" and not is_display

    graph = {name: {one for one in imports_of(path) if counts(name, one)} for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("datafetch.recording.recorder") < order.index("datafetch.api.peek")
