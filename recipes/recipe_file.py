"""A recipe in a Python file of the user's, which needs no packaging."""

import ast
import importlib
import importlib.util
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from ..artifacts.errors import Error
from ..artifacts.manifest import Plan
from ..artifacts.paths import user_path
from ..artifacts.plugins import find_plugin
from .checkpoint import Checkpoint
from .draft import Draft
from .modules.lines import cause_of, raised_at

_NAMELESS = "_framekiln_recipe"  # for a file that cannot be imported by its own name
_folders: list[str] = []  # that recipes have put on the import path


def load_recipe(path: str) -> Callable[[Checkpoint, Draft], Plan]:
    """Run the file, and return its function `recipe`. It may import the files beside it.

    Its folder stays at the end of the import path, where compile processes find any Definition of its own.
    """
    file = user_path(path).resolve()
    try:
        source = file.read_bytes()
    except OSError as error:
        raise Error(f"Cannot read the recipe {path}: {error.strerror}. Give a Python file.") from error
    _make_importable(file.parent)
    module = ModuleType(_module_name(file))
    module.__file__ = str(file)
    module.__spec__ = importlib.util.spec_from_file_location(module.__name__, file)
    sys.modules[module.__name__] = module
    with _reporting(path):
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    _check_imports(ast.parse(source), file)
    own = getattr(module, "recipe", None)
    if not callable(own):
        raise Error(f"{path} has no function recipe(checkpoint, draft). Add one; docs/recipes.md shows how.")

    def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
        with _reporting(path):
            plan = own(checkpoint, draft)
        if not isinstance(plan, Plan):
            raise Error(f"The recipe in {path} must return the plan, and returns {type(plan).__name__}. Correct it.")
        _check_definitions(plan, file)
        _check_prompt_builders(plan, module, path)
        return plan

    return recipe


def _make_importable(folder: Path) -> None:
    """What was imported from any recipe's folder is forgotten: it may have been edited, or have a namesake here."""
    for name, module in list(sys.modules.items()):
        origin = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(origin, str) and any(_is_imported_from(known, name, origin) for known in _folders):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if entry not in _folders]
    _folders[:] = [] if str(folder) in sys.path else [str(folder)]
    sys.path.extend(_folders)
    importlib.invalidate_caches()
    linecache.checkcache()


def _is_imported_from(folder: str, name: str, origin: str) -> bool:
    """Not merely lying below it, as a virtual environment may. framekiln itself may be checked out there."""
    top = name.partition(".")[0]
    return top != __name__.partition(".")[0] and origin.startswith((f"{folder}/{top}.py", f"{folder}/{top}/"))


def _module_name(file: Path) -> str:
    """The name under which another process would import this very file."""
    try:
        spec = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
    except ValueError:  # a module of that name is loaded, and has no spec
        spec = None
    return file.stem if spec and spec.origin and Path(spec.origin).resolve() == file else _NAMELESS


@contextmanager
def _reporting(path: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except SyntaxError as error:
        place = f"{error.filename}:{error.lineno}" if error.lineno else path
        raise Error(f"{place} is not Python in UTF-8: {error.msg}. Correct it.") from error
    except (Exception, SystemExit) as error:  # a user's code can fail in any way
        line = raised_at(error)
        raise Error(
            f"The recipe {path} fails{f' at {line}' if line else ''}: {cause_of(error)}. Correct it."
        ) from error


def _check_imports(tree: ast.Module, file: Path) -> None:
    """Refuse an import that a file beside the recipe was meant for, and that another module has answered."""
    names = [alias.name for node in tree.body if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in tree.body if isinstance(node, ast.ImportFrom) and node.module]
    for name in names:
        beside = file.with_name(f"{name}.py")
        found = getattr(sys.modules.get(name), "__file__", None)
        if found and beside != file and beside.is_file() and not beside.samefile(found):
            raise Error(f"{file.name} imports {name}, and that is {found} and not the file beside it. Rename one.")


def _check_definitions(plan: Plan, file: Path) -> None:
    for program in plan.programs.values():
        module, _, name = program.kind.partition(":")
        if module == _NAMELESS:
            raise Error(
                f"The compilers must import {name}, and {file.name} is not a name that Python can import it by, or is "
                "another module's. Rename the file, as my_recipe.py for example."
            )


def _check_prompt_builders(plan: Plan, module: ModuleType, path: str) -> None:
    for name, kind in vars(module).items():
        is_own = isinstance(kind, type) and kind.__module__ == module.__name__
        if not (is_own and any(base.__name__ == "SpeechPrompts" for base in kind.__mro__)):
            continue
        if not (plan.prompt and find_plugin("framekiln.prompts", plan.prompt.builder, "prompt builder")):
            raise Error(
                f"{path} defines the prompt builder {name}, which runs wherever the bundle does and so cannot come "
                "from a recipe's file. Install it as a package; docs/recipes.md shows how."
            )
