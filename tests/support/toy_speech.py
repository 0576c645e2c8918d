"""A speech family as another package would add it: Nano's weights, with no decision, under other frame rules.

Under `end-token`, as in Qwen3-TTS, the first codebook has an extra id that stops, and the text is fed in a token a
frame. Under `all-zero`, as in CSM, a frame whose first codes are all 0 stops, and the text column is a constant.
"""

import msgspec
import torch

from framekiln.artifacts.manifest import Column, Decoder, Frames, Prompt, Stop
from framekiln.recipes import frames, gpt2
from framekiln.recipes.stacks import embedding, seen_width
from framekiln.recipes.tokenizer_files import add_tokenizer
from framekiln.runtime.families.speech import SpeechPrompts

CODEBOOKS = 3
CODES = 4  # so few that a stop soon comes
TEXT_PAD = 3
DEFAULTS = {"max_frames": 40, "max_text_tokens": 0}


def recipe(checkpoint, draft):
    config = checkpoint.config
    blocks = msgspec.convert(config["gpt2_config"], gpt2.Config)
    vocabulary = config["gpt2_config"]["vocab_size"]
    ends_by_token = config["rule"] == "end-token"
    generator = torch.Generator().manual_seed(2)
    text = checkpoint.take("transformer.wte.weight", vocabulary, blocks.n_embd)
    audio = [text.std() * torch.randn(CODES + 1, blocks.n_embd, generator=generator) for _ in range(CODEBOOKS)]
    heads = [torch.randn(CODES + 1, blocks.n_embd, generator=generator) / blocks.n_embd**0.5 for _ in audio]
    embed, (*tables, _) = embedding(draft, "embed", [*audio, text], draft.dtype)
    backbone = gpt2.stack(checkpoint, draft, "transformer", "backbone", blocks, blocks.n_layer, 128)
    frames.add_backbone(draft, embed, backbone)
    local = gpt2.stack(checkpoint, draft, "local_transformer", "local", blocks, 1, CODEBOOKS + 1)
    limits = [CODES + 1 if ends_by_token else CODES, *[CODES] * (CODEBOOKS - 1)]
    draws = [
        frames.Draw(draft.add_weights(f"head.{k}", {"head": head}, draft.dtype), limit, table)
        for k, (head, limit, table) in enumerate(zip(heads, limits, tables, strict=True))
    ]
    codes = [Column("drawn", k) for k in range(CODEBOOKS)]
    rule = Frames(
        slot_id=TEXT_PAD,
        pad_code=CODES,
        unused_code=CODES,
        truncates=True,
        decides=False,
        stop=Stop(CODES) if ends_by_token else Stop(0, channels=2),
        row=(*codes, Column("tape" if ends_by_token else "constant", TEXT_PAD)),
    )
    decoder = Decoder(
        context=128,
        columns=(*[CODES + 1] * CODEBOOKS, vocabulary),
        channels=frames.add_channels(draft, local, [], draws, CODES, decides=False),
        seen_width=seen_width(CODES),
        width=blocks.n_embd,
        frames=rule,
    )
    prompt = Prompt(config.get("builder", "toy"), *add_tokenizer(checkpoint, draft, "sentencepiece"))
    return draft.plan("toy", decoder, prompt, DEFAULTS)


class Prompts(SpeechPrompts):
    """With a tape, the prompt holds the first token of the text, and the tape the others."""

    def rows(self, script):
        ids = self.tokenizer.encode(script.text)
        taped = self.decoder.frames.row[-1].source == "tape"
        return torch.tensor([[*[CODES] * CODEBOOKS, token] for token in (ids[:1] if taped else ids)])

    def tape(self, script):
        return torch.tensor(self.tokenizer.encode(script.text)[1:], dtype=torch.int64).view(-1, 1)
