"""Hard-link this environment's torch, and all that it requires, into the empty environment at the given path.

Those are 5 GB, which pip would otherwise unpack a second time. It still replaces any that it would not have chosen.
"""

import sys
import sysconfig
from importlib import metadata, util
from pathlib import Path

from packaging.requirements import Requirement


def required(name: str, extras: set[str]) -> set[str]:
    """A distribution's name, with those of all that it needs on this machine."""
    found = {metadata.distribution(name).name}
    for need in map(Requirement, metadata.requires(name) or ()):
        if need.marker is None or any(need.marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            found |= required(need.name, need.extras)
    return found


def lend(name: str, site: Path) -> None:
    """Its bytecode goes too. Its scripts do not, since they name this environment's interpreter."""
    distribution = metadata.distribution(name)
    files = {Path(file) for file in distribution.files or () if ".." not in file.parts}
    files |= {Path(util.cache_from_source(file)) for file in files if file.suffix == ".py"}
    for file in files:
        source = Path(distribution.locate_file(file))
        if source.exists() and not (site / file).exists():
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            (site / file).hardlink_to(source)


if __name__ == "__main__":
    (environment,) = sys.argv[1:]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    for name in required("torch", set()):
        lend(name, packages)
