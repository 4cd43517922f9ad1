"""The package's modules import each other in no cycle."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "python/tutti"


def import_graph(package):
    """Maps each module to the package's modules that it imports, inside functions too."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set() for name in paths}
    compiled = {f"{package.name}.{stub.stem}" for stub in package.glob("*.pyi")}
    for name, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                # `from a import b` imports the module a.b if there is one, and otherwise needs a.
                for target in (f"{base}.{alias.name}" for alias in node.names):
                    imported.add(target if target in graph or target in compiled else base)
        graph[name.removesuffix(".__init__")] = imported & graph.keys()
    return graph


def test_the_package_has_no_import_cycle():
    graph = import_graph(PACKAGE)
    assert "tutti._tensors" in graph["tutti._dispatch"]  # an import inside a function
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError lists the modules


@pytest.mark.parametrize("line", ["import p.a", "from p import a", "from .a import x"])
def test_a_cycle_through_a_function_is_found(line, tmp_path):
    (package := tmp_path / "p").mkdir()
    (package / "a.py").write_text("from p.b import f")
    (package / "b.py").write_text(f"def f():\n    {line}")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()
