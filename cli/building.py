"""`framekiln build`."""

import signal
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ..artifacts.errors import Error
from .shared import note, numbers


def build(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, or a checkpoint's folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="BUNDLE", help="The folder to write.")],
    codec: Annotated[str | None, typer.Option(help="A hub id, a folder or `none`. Default: the model's own.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="float32 (default on a CPU), bfloat16 (default on a GPU) or float16.")
    ] = None,
    backend: Annotated[str, typer.Option(help="What compiles the programs.")] = "inductor",
    batch: Annotated[str | None, typer.Option(help="Batch sizes to compile. Default: 1, and 1,2 for v1.5.")] = None,
    context: Annotated[
        int | None, typer.Option(help="Rows of prompt and output together. Default: 2048 or 4096.")
    ] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Compile a sampling setting in as a constant.")
    ] = None,
    quantize: Annotated[str | None, typer.Option(metavar="int8", help="Store the layers' matrices in 8 bits.")] = None,
    only: Annotated[
        str | None, typer.Option(metavar="frame", help="Just hidden state to codes, with no backbone.")
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Build a released model's shape, with no download.")
    ] = False,
) -> None:
    """Compile a model into a bundle, and check it against the eager model."""
    from ..aot.build import build as build_bundle

    started = time.monotonic()
    batches: list[Any] | None = None if batch is None else numbers("--batch", batch)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # a cancelled CI job cleans up too
    try:
        build_bundle(
            model,
            output,
            codec=codec,
            device=device,
            dtype=dtype,
            backend=backend,
            batch=batches,
            context=context,
            pin=dict(map(_pin, pin or [])),
            quantize=quantize,
            only=only,
            random_weights=random_weights,
            progress=note,
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"Built and verified {output} in {time.monotonic() - started:.0f} s.")


def _pin(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip().replace("-", "_"), float(value)
    except ValueError:
        raise Error(f"--pin takes NAME=VALUE with one number, such as temperature=0, not {text!r}.") from None
