"""A recipe in a Python file of the user's, which needs no packaging."""

import runpy
from collections.abc import Callable

from ..artifacts.errors import Error
from ..artifacts.manifest import Plan
from .checkpoint import Checkpoint
from .draft import Draft


def load_recipe(path: str) -> Callable[[Checkpoint, Draft], Plan]:
    """Run the file, and return its function `recipe`."""
    recipe = runpy.run_path(path).get("recipe")
    if not callable(recipe):
        raise Error(f"{path} has no function recipe(checkpoint, draft). Add one; docs/recipes.md shows how.")
    return recipe
