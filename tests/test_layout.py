"""The shape of the source: imports run one way and never in a circle, and folders stay small enough to take in."""

import ast
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import framekiln

ROOT = Path(framekiln.__file__).parent
MAY_IMPORT = {
    "artifacts": set(),
    "kernels": {"artifacts"},
    "recipes": {"artifacts", "kernels"},
    "runtime": {"artifacts"},
    "aot": {"artifacts", "kernels", "recipes", "runtime"},
    "cli": {"aot", "artifacts", "recipes", "runtime"},
}
FILES = [file for folder in MAY_IMPORT for file in sorted((ROOT / folder).rglob("*.py"))]


def module_of(file):
    return ".".join(("framekiln", *file.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__")


@cache
def imports():
    """The modules of ours that each one imports, within functions and for type checking too."""
    graph = {module_of(file): set() for file in FILES}
    for file in FILES:
        package = module_of(file.with_name("__init__.py"))
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                named = [f"{source}.{alias.name}" for alias in node.names]
                graph[module_of(file)] |= {name if name in graph else source for name in named} & graph.keys()
    return graph


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    own = [imported for module, imported in imports().items() if module.split(".")[1] == folder]
    assert {name.split(".")[1] for imported in own for name in imported} - {folder} == MAY_IMPORT[folder]


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(TopologicalSorter(imports()).static_order())) == len(FILES)  # a CycleError names the circle


def test_no_folder_has_more_than_16_source_files():
    assert {folder: count for folder, count in Counter(file.parent for file in FILES).items() if count > 16} == {}


def test_the_clients_of_the_runtime_use_no_private_names_of_other_objects():
    folders = (ROOT / "cli", ROOT / "runtime/server", ROOT / "aot/bench")
    clients = [file for file in FILES if any(map(file.is_relative_to, folders))]
    private = [
        f"{file.name}: {ast.unparse(node)}"
        for file in clients
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and ast.unparse(node.value) not in ("self", "cls")
    ]
    assert private == []
