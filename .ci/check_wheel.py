"""Build the wheel by way of the sdist, and run it from another folder."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("aot", "artifacts", "cli", "kernels", "recipes", "runtime")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(
            [sys.executable, "-m", "build", "--quiet", "--no-isolation", "--outdir", scratch, ROOT], check=True
        )
        site = Path(scratch, "site")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(site)
        sources = [file.relative_to(ROOT) for package in PACKAGES for file in (ROOT / package).rglob("*.py")]
        if missing := [str(source) for source in sources if not (site / "framekiln" / source).exists()]:
            sys.exit(f"The wheel lacks {', '.join(missing)}.")
        names = f"import framekiln as f; [getattr(f, name) for name in f.__all__]; assert {scratch!r} in f.__file__"
        for arguments in (["-c", names], ["-m", "framekiln", "--version"]):
            environment = os.environ | {"PYTHONPATH": str(site)}
            subprocess.run([sys.executable, *arguments], cwd=scratch, env=environment, check=True)


if __name__ == "__main__":
    main()
