"""MOSS-TTS-Local as released, with its local block given as a plain module."""

import torch.nn.functional as F
from torch import nn

from framekiln.recipes.models import moss_local
from framekiln.recipes.modules import load


class Block(nn.Module):
    """Its names are the checkpoint's, and its defaults the released model's."""

    def __init__(self, config):
        super().__init__()
        language = config["language_config"]
        width = config.get("local_hidden_size", 1536)
        inner = config.get("local_ffn_hidden_size", 8960)
        eps = language.get("rms_norm_eps", 1e-6)
        self.size = language.get("head_dim", 128)
        q_width = language["num_attention_heads"] * self.size
        kv_width = language["num_key_value_heads"] * self.size
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = nn.Module()
        self.self_attn.q_proj = nn.Linear(width, q_width, bias=False)
        self.self_attn.k_proj = nn.Linear(width, kv_width, bias=False)
        self.self_attn.v_proj = nn.Linear(width, kv_width, bias=False)
        self.self_attn.o_proj = nn.Linear(q_width, width, bias=False)
        self.self_attn.q_norm = nn.RMSNorm(self.size, eps)
        self.self_attn.k_norm = nn.RMSNorm(self.size, eps)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = nn.Module()
        self.mlp.gate_proj = nn.Linear(width, inner, bias=False)
        self.mlp.up_proj = nn.Linear(width, inner, bias=False)
        self.mlp.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        attention = self.self_attn
        heads = (*x.shape[:2], -1, self.size)
        normed = self.input_layernorm(x)
        q = attention.q_norm(attention.q_proj(normed).view(heads)).transpose(1, 2)
        k = attention.k_norm(attention.k_proj(normed).view(heads)).transpose(1, 2)
        v = attention.v_proj(normed).view(heads).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(F.silu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed))


def blocks(checkpoint):
    for index in range(checkpoint.config["local_num_layers"]):
        yield load(Block(checkpoint.config), checkpoint, f"local_transformer.layers.{index}")


def recipe(checkpoint, draft):
    draft.replace("local", blocks(checkpoint))
    return moss_local.recipe(checkpoint, draft)
