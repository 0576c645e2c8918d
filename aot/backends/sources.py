"""The digest of the source code that decides a program's compiled form, and of no other code.

It covers the *closure* of some functions and classes: their own statements, and every top-level statement that those
name, through any chain of imports. Comments, docstrings, layout and the file that a statement lies in do not count.
"""

import ast
import hashlib
import importlib.util
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...artifacts.errors import Error

_PACKAGE = __name__.partition(".")[0]
# These choose among all the programs or all the targets. The caller names the chosen one, so the rest stay out.
_DISPATCHERS = ("definition_of", "for_inductor")
_MESSAGES = f"{_PACKAGE}.artifacts.errors"  # the wording of a refusal changes no compiled code


class _Place(NamedTuple):
    """A top-level statement."""

    module: str
    number: int


class _Module(NamedTuple):
    statements: list[ast.stmt]
    defined: dict[str, list[int]]  # for each global name, the statements that bind it
    imported: dict[str, list[str]]  # for each imported name, the dotted names that it stands for
    effects: list[int]  # statements that run for their effect, and so count for all that the module defines


def source_digest(roots: Sequence[Callable[..., object]], unused_ops: Collection[str] = ()) -> str:
    """Hash the closure of `roots`. In a table `Ops(name=...)`, the entries of `unused_ops` are left out."""
    packages = {_PACKAGE, *(root.__module__.partition(".")[0] for root in roots)}
    closure = _Closure(packages.union(*map(_modules_beside, packages)), frozenset(unused_ops))
    for root in roots:
        closure.add(f"{root.__module__}.{root.__qualname__}")
    return hashlib.sha256("\n".join(closure.lines()).encode()).hexdigest()


def _modules_beside(module: str) -> set[str]:
    """A lone file, such as a recipe's, has no package. The files in its folder stand for one."""
    path = source_file(module)
    return set() if path is None or path.name == "__init__.py" else {file.stem for file in path.parent.glob("*.py")}


def source_file(module: str) -> Path | None:
    """None for a folder without `__init__.py`, and for a name that is no module."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


class _Closure:
    """Statements are numbered as they are found, and a reference is hashed as those numbers."""

    def __init__(self, packages: Collection[str], unused_ops: frozenset[str]) -> None:
        self._packages = packages
        self._unused_ops = unused_ops
        self._found: list[_Place] = []
        self._modules: dict[str, _Module | None] = {}

    def add(self, dotted: str) -> None:
        if not any(isinstance(target, _Place) for target in self._resolve(dotted)):
            raise Error(f"Cannot find the source of {dotted}. Define it at the top level of an installed module.")
        self._refer(dotted)

    def lines(self) -> Iterator[str]:
        for place in self._found:  # which grows as it is read
            module = self._module(place.module)
            assert module is not None
            statement = module.statements[place.number]
            text, names = _syntax(statement, self._unused_ops)
            yield text
            if getattr(statement, "name", None) in _DISPATCHERS and place.module.startswith(f"{_PACKAGE}."):
                continue
            for name in names:
                if name.partition(".")[0] in module.defined.keys() | module.imported.keys():
                    yield f"{name} is {self._refer(f'{place.module}.{name}')}"

    def _refer(self, dotted: str) -> list[int | str]:
        targets = list(self._resolve(dotted))
        for target in targets:
            if isinstance(target, _Place) and target not in self._found:
                self._found.append(target)
        return [self._found.index(target) if isinstance(target, _Place) else target for target in targets]

    def _resolve(self, dotted: str) -> Iterator[_Place | str]:
        """The statements that a dotted name stands for. Another library's name stands for itself."""
        parts = dotted.split(".")
        if parts[0] not in self._packages or dotted.startswith(f"{_MESSAGES}."):
            yield dotted
            return
        for length in range(1, len(parts) + 1):
            name = ".".join(parts[:length])
            module = self._module(name)
            if module is None:
                continue
            if length == len(parts):  # a module that is passed around whole
                yield from (_Place(name, number) for number in range(len(module.statements)))
                return
            own = module.defined.get(parts[length], [])
            submodule = f"{name}.{parts[length]}"  # which a package may import, and the next round looks into
            origins = [origin for origin in module.imported.get(parts[length], ()) if origin != submodule]
            if own or origins:
                yield from (_Place(name, number) for number in own + module.effects)
                for origin in origins:
                    yield from self._resolve(".".join((origin, *parts[length + 1 :])))
                return

    def _module(self, name: str) -> _Module | None:
        if name not in self._modules:
            path = source_file(name)
            self._modules[name] = None if path is None else _parse(name, path.name == "__init__.py", path.read_bytes())
        return self._modules[name]


@cache
def _parse(name: str, is_package: bool, source: bytes) -> _Module:
    tree = ast.parse(source)
    module = _Module([], {}, {}, [])
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
        for bound, origin in _imports(node, name if is_package else name.rpartition(".")[0]):
            module.imported.setdefault(bound, []).append(origin)
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            continue
        names = _bound_names(statement)
        for bound in names:
            module.defined.setdefault(bound, []).append(len(module.statements))
        if not names:
            module.effects.append(len(module.statements))
        module.statements.append(statement)
    return module


def _imports(node: ast.AST, package: str) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, with the dotted name of its value."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (top, top)
    elif isinstance(node, ast.ImportFrom):
        origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        for alias in node.names:
            if alias.name == "*":
                raise Error(f"A program's key cannot follow `from {origin} import *`. Import each name by itself.")
            yield alias.asname or alias.name, f"{origin}.{alias.name}"


def _bound_names(statement: ast.AST) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Name):
        return [statement.id] if isinstance(statement.ctx, ast.Store) else []
    if isinstance(statement, ast.comprehension):
        return []
    return [name for child in ast.iter_child_nodes(statement) for name in _bound_names(child)]


@cache
def _syntax(statement: ast.stmt, unused_ops: frozenset[str]) -> tuple[str, list[str]]:
    """A statement's text, and the dotted names that it reads."""
    tree = deepcopy(statement)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "Ops":
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in unused_ops]
    tree = _WithoutImports().visit(tree)
    return ast.unparse(tree), list(dict.fromkeys(_names_read(tree)))


class _WithoutImports(ast.NodeTransformer):
    """An import within a function says where code lies. What it stands for is hashed with the names that use it."""

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        return None


def _names_read(node: ast.AST) -> Iterator[str]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        if isinstance(node.ctx, ast.Load):
            yield ".".join((node.id, *attributes))
        return
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns"):  # a type's own code does not run
            continue
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from _names_read(child)
