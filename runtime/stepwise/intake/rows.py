"""What any prompt's rows must be, whether a builder or the caller made them."""

import torch
from torch import Tensor

from ....artifacts.errors import Error
from ....artifacts.manifest import Decoder
from ...scheduling.jobs import Branches
from ..settings import Settings


def distinct(branches: Branches) -> Branches:
    """Guidance between equal prompts changes nothing, so it need not run."""
    return branches[:1] if branches[1:] and torch.equal(*branches) else branches


def check_rows(decoder: Decoder, prompt: object) -> Tensor:
    """Return a prompt tensor as [rows, columns] on the host."""
    columns = len(decoder.columns)
    wanted = f"[rows, {columns}]" if decoder.frames else "[tokens]"
    if not isinstance(prompt, Tensor) or prompt.dtype != torch.int64:
        found = getattr(prompt, "dtype", type(prompt).__name__)
        raise Error(f"A prompt is text or an int64 tensor {wanted}, not {found}.")
    rows = prompt.cpu()[:, None] if prompt.dim() == 1 else prompt.cpu()
    if rows.dim() != 2 or rows.shape[1] != columns:
        raise Error(f"A prompt tensor must have the shape {wanted}, not {list(prompt.shape)}.")
    outside = ((rows < 0) | (rows >= torch.tensor(decoder.columns))).nonzero()
    if len(outside):
        row, column = outside[0].tolist()
        raise Error(
            f"Prompt row {row} holds {rows[row, column]}, outside 0 to {decoder.columns[column] - 1}. Correct it."
        )
    return rows


def check_length(settings: Settings, rows: Tensor) -> None:
    decoder = settings.decoder
    if not len(rows):
        raise Error("The prompt is empty. Give at least one token.")
    if len(rows) > decoder.context:
        what = "the text or the voice clip" if decoder.frames else "it"
        refusal = f"The prompt has {len(rows)} rows, more than this bundle's context of {decoder.context}."
        raise settings.variants.too_long(f"{refusal} Shorten {what}", len(rows))
