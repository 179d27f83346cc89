"""Rules for the source as a whole, which the linters do not check."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"


def modules_in(root):
    """Each module's name, with its package and its syntax tree."""
    found = {}
    for path in sorted(root.rglob("*.py")):
        package = ".".join(path.parent.relative_to(root).parts)
        name = package if path.stem == "__init__" else f"{package}.{path.stem}"
        found[name] = (package, ast.parse(path.read_text("utf-8")))
    return found


def repeated_classes(modules):
    places = defaultdict(list)
    for name, (_, tree) in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(name)
    return {name: found for name, found in places.items() if len(found) > 1}


def imports_of(name, modules):
    """Wherever they stand: an import in a function or under TYPE_CHECKING ties two modules all the same."""
    package, tree = modules[name]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (full if (full := f"{base}.{alias.name}") in modules else base for alias in node.names)


def cycles(modules):
    graph = {name: sorted(set(imports_of(name, modules)) & modules.keys()) for name in modules}
    found = []
    while True:
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            found.append(" -> ".join(cycle))
            graph[cycle[0]].remove(cycle[1])
        else:
            return found


def test_a_class_name_has_one_meaning():
    assert repeated_classes(modules_in(SOURCE)) == {}


def test_no_modules_import_each_other():
    assert cycles(modules_in(SOURCE)) == []


@pytest.mark.parametrize(
    "way_back", ["import p.a", "def f():\n    from . import a", "if TYPE_CHECKING:\n    from .a import Job"]
)
def test_the_checks_notice_a_cycle_and_a_repeated_name(tmp_path, way_back):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/a.py").write_text("from p import b\nclass Job: ...")
    (tmp_path / "p/b.py").write_text(f"{way_back}\nclass Job: ...")
    assert len(cycles(modules_in(tmp_path))) == 1
    assert repeated_classes(modules_in(tmp_path)) == {"Job": ["p.a", "p.b"]}
