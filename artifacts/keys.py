"""An artifact's key: a hash of everything that changes its code, and of nothing else."""

import ast
import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from .manifest import Program, Target


def artifact_key(program: Program, batch: int | None, target: Target, toolchain: dict[str, str]) -> str:
    """Shapes, dtypes and pinned sampling settings are in `program`; the back end and its sources in `toolchain`."""
    # Inputs are passed by position, so their order counts although the encoding sorts dictionaries.
    parts = (program, list(program.inputs), batch, target, toolchain)
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()


def source_digest(files: Iterable[Path]) -> str:
    """Hash Python files by their syntax, so that comments, docstrings, layout and location do not count."""
    digest = hashlib.sha256()
    for file in files:
        tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        digest.update(ast.unparse(tree).encode())
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
