"""No modules of the package or of the benchmarks import each other in a circle."""

import ast
import graphlib
import importlib.util

import pytest
from native import ROOT


def imported_names(path, package):
    """What a file imports, also inside its functions. `from a import b` may mean a module `a.b`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ([alias.name] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ([f"{source}.{alias.name}", source] for alias in node.names)


def import_graph(folder):
    """For each module in a package's folder, those of the package that it imports."""
    candidates = {}
    for path in folder.rglob("*.py"):
        package = ".".join(path.parent.relative_to(folder.parent).parts)
        name = package if path.stem == "__init__" else f"{package}.{path.stem}"
        candidates[name] = list(imported_names(path, package))
    return {
        name: {next((each for each in names if each in candidates), None) for names in imports}
        for name, imports in candidates.items()
    }


@pytest.mark.parametrize("folder", ["python/rowfeed", "benches"])
def test_there_is_no_circle(folder):
    graph = import_graph(ROOT / folder)
    assert len(graph) > 10
    graphlib.TopologicalSorter(graph).prepare()


def test_a_circle_would_be_found(tmp_path):
    (tmp_path / "__init__.py").write_text("")
    (tmp_path / "one.py").write_text("from . import two")
    (tmp_path / "two.py").write_text("def late():\n    from .one import name")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()
