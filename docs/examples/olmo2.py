from typing import Literal

from torch import nn
from transformers import Olmo2Config
from transformers.models.olmo2.modeling_olmo2 import Olmo2DecoderLayer, Olmo2RotaryEmbedding

from framekiln.recipes import llama
from framekiln.recipes.modules import load
from framekiln.recipes.text import text_model


class Config(llama.Config):
    model_type: Literal["olmo2"] = "olmo2"


class Block(nn.Module):
    def __init__(self, layer, rotary):
        super().__init__()
        self.layer = layer
        self.rotary = rotary

    def forward(self, x, positions):
        return self.layer(x, position_embeddings=self.rotary(x, positions))


def recipe(checkpoint, draft):
    config = Olmo2Config(**checkpoint.config, attn_implementation="sdpa")

    def read_layer(checkpoint, prefix, shape):
        return Block(load(Olmo2DecoderLayer(config, 0), checkpoint, prefix), Olmo2RotaryEmbedding(config))

    return text_model(checkpoint, draft, "olmo2", checkpoint.read_config(Config), read_layer)
