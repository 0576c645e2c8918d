"""A fine-tune of MOSS-TTS-Local, as its owner would have it: plain PyTorch that knows nothing of framekiln.

It adds a table of speakers and a style vector, and its local blocks have layer scales and a squared ReLU.
"""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Qwen3Config, Qwen3Model


class Conditioner(nn.Module):
    """The speaker is added to every row of the backbone. The style becomes one row before the prompt."""

    def __init__(self, config):
        super().__init__()
        width = config["language_config"]["hidden_size"]
        self.speakers = nn.Embedding(len(config["speakers"]), width)
        self.style = nn.Sequential(nn.Linear(config["style_size"], width), nn.Tanh(), nn.Linear(width, width))

    def forward(self, speaker, conditioning):
        return {"added": self.speakers(speaker), "prefix": self.style(conditioning)}


class SelfAttention(nn.Module):
    def __init__(self, width, language):
        super().__init__()
        self.size = language["head_dim"]
        self.q_proj = nn.Linear(width, language["num_attention_heads"] * self.size, bias=False)
        self.k_proj = nn.Linear(width, language["num_key_value_heads"] * self.size, bias=False)
        self.v_proj = nn.Linear(width, language["num_key_value_heads"] * self.size, bias=False)
        self.o_proj = nn.Linear(language["num_attention_heads"] * self.size, width, bias=False)
        self.q_norm = nn.RMSNorm(self.size, language["rms_norm_eps"])
        self.k_norm = nn.RMSNorm(self.size, language["rms_norm_eps"])

    def forward(self, x):
        heads = (*x.shape[:2], -1, self.size)
        q = self.q_norm(self.q_proj(x).view(heads)).transpose(1, 2)
        k = self.k_norm(self.k_proj(x).view(heads)).transpose(1, 2)
        v = self.v_proj(x).view(heads).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class GatedMLP(nn.Module):
    def __init__(self, width, inner, out, activation=F.silu):
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, out, bias=False)
        self.activation = activation

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class LocalBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        language = config["language_config"]
        width = config["local_hidden_size"]
        self.input_layernorm = nn.RMSNorm(width, language["rms_norm_eps"])
        self.self_attn = SelfAttention(width, language)
        self.attn_scale = nn.Parameter(torch.ones(width))
        self.post_attention_layernorm = nn.RMSNorm(width, language["rms_norm_eps"])
        self.mlp = GatedMLP(width, config["local_ffn_hidden_size"], width, lambda y: F.relu(y).square())
        self.mlp_scale = nn.Parameter(torch.ones(width))

    def forward(self, x):
        x = x + self.attn_scale * self.self_attn(self.input_layernorm(x))
        return x + self.mlp_scale * self.mlp(self.post_attention_layernorm(x))


class FineTune(nn.Module):
    """A row is a text id and then a code of each codebook. Each of those columns has its own table and head."""

    def __init__(self, config):
        super().__init__()
        language = Qwen3Config(**config["language_config"])
        width = language.hidden_size
        local = config["local_hidden_size"]
        inner = config["additional_mlp_ffn_hidden_size"]
        sizes = [language.vocab_size, *[config["audio_vocab_size"] + 1] * config["n_vq"]]
        self.config = config
        self.conditioner = Conditioner(config)
        self.model = nn.Module()
        self.model.embedding_list = nn.ModuleList(nn.Embedding(size, width) for size in sizes)
        self.model.language_model = Qwen3Model(language)
        self.speech_embedding_to_local_mlp = GatedMLP(width, inner, local)
        self.local_transformer = nn.Module()
        self.local_transformer.layers = nn.Sequential(*(LocalBlock(config) for _ in range(config["local_num_layers"])))
        self.local_transformer.norm = nn.RMSNorm(local, language.rms_norm_eps)
        self.local_to_speech_embedding_mlps = nn.ModuleList(GatedMLP(local, inner, width) for _ in sizes)
        self.layer_norm_before_lm_heads = nn.ModuleList(nn.RMSNorm(width, 1e-6) for _ in sizes)
        self.lm_heads = nn.ModuleList(nn.Linear(width, size, bias=False) for size in sizes)

    @torch.no_grad()
    def greedy(self, rows, speaker, style, most_frames):
        """The codes [frames, codebooks] that follow the prompt `rows` [count, 1 + codebooks]."""
        given = self.conditioner(torch.tensor([self.config["speakers"].index(speaker)]), style[None])
        prompt = len(rows)
        for _ in range(most_frames):
            x = sum(table(ids) for table, ids in zip(self.model.embedding_list, rows.T, strict=True))
            x = torch.cat((given["prefix"], x)) + given["added"]
            row = self._next_row(self.model.language_model(inputs_embeds=x[None]).last_hidden_state[0, -1])
            if row[0] == self.config["audio_end_token_id"]:
                break
            rows = torch.cat((rows, row[None]))
        return rows[prompt:, 1:]

    def _next_row(self, hidden):
        go_or_stop = [self.config["audio_assistant_gen_slot_token_id"], self.config["audio_end_token_id"]]
        inputs = [hidden]
        row = []
        for column, table in enumerate(self.model.embedding_list):
            x = self.speech_embedding_to_local_mlp(torch.stack(inputs))
            x = self.local_transformer.norm(self.local_transformer.layers(x[None]))[0, -1]
            x = self.layer_norm_before_lm_heads[column](self.local_to_speech_embedding_mlps[column](x))
            allowed = torch.arange(self.config["audio_vocab_size"]) if column else torch.tensor(go_or_stop)
            row.append(allowed[self.lm_heads[column](x)[allowed].argmax()])
            inputs.append(table(row[-1]))
        return torch.stack(row)
