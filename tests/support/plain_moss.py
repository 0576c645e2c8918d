"""Nano and LAION's Small as ordinary PyTorch modules with the released tensor names. They share no code with ours."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config["n_embd"]
        self.settings = config
        self.ln_1 = nn.LayerNorm(width, config["layer_norm_epsilon"])
        self.ln_2 = nn.LayerNorm(width, config["layer_norm_epsilon"])
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)})
        inner = config["n_inner"]
        self.mlp = nn.ModuleDict({"fc_in": nn.Linear(width, inner), "fc_out": nn.Linear(inner, width)})

    def forward(self, x):
        """[rows, width], causally."""
        q, k, v = self.attn.c_attn(self.ln_1(x)).view(len(x), 3, self.settings["n_head"], -1).permute(1, 2, 0, 3)
        speeds = self.settings["rope_base"] ** -(torch.arange(0, q.shape[2], 2) / q.shape[2])
        turns = torch.polar(torch.ones(()), torch.arange(len(x))[:, None] * speeds)
        q, k = (torch.view_as_real(torch.complex(t[..., ::2], t[..., 1::2]) * turns).flatten(2) for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn.c_proj(mixed.transpose(0, 1).flatten(1))
        inner = self.mlp.fc_in(self.ln_2(x))
        silu = self.settings["activation_function"] == "silu"
        return x + self.mlp.fc_out(F.silu(inner) if silu else F.gelu(inner, approximate="tanh"))


class Transformer(nn.Module):
    def __init__(self, config, depth):
        super().__init__()
        self.h = nn.Sequential(*(Block(config) for _ in range(depth)))
        self.ln_f = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])

    def forward(self, x):
        return self.ln_f(self.h(x))[-1]


class Speaker(nn.Module):
    """The tables, their tied heads and the local transformer, which both models have."""

    def __init__(self, config):
        super().__init__()
        blocks = config["gpt2_config"]
        self.pad = config["audio_pad_token_id"]
        self.slot = config["audio_assistant_slot_token_id"]
        self.local_transformer = Transformer(blocks, 1)
        self.audio_embeddings = nn.ModuleList(nn.Embedding(self.pad, blocks["n_embd"]) for _ in range(config["n_vq"]))
        self.audio_lm_heads = nn.ModuleList(map(tied_head, self.audio_embeddings))

    def summed_codes(self, rows):
        columns = zip(self.audio_embeddings, rows.T[1:], strict=True)
        return sum(table(codes.clamp(max=self.pad - 1)) * (codes != self.pad)[:, None] for table, codes in columns)

    @torch.no_grad()
    def greedy(self, rows, most, *, neutral=None, guidance=1.0, least=0):
        """The codes [frames, n_vq] up to the stop, which the conditional prompt decides alone."""
        prompts = [rows] if neutral is None else [rows, neutral]
        frames = []
        while len(frames) < most:
            stops, inputs = zip(*map(self.start_frame, prompts), strict=True)
            if stops[0] and len(frames) >= least:
                break
            codes = []
            for table, head in zip(self.audio_embeddings, self.audio_lm_heads, strict=True):
                logits = [head(self.local_transformer(x)) for x in inputs]
                codes.append((logits[-1] + guidance * (logits[0] - logits[-1])).argmax().item())
                inputs = [torch.cat((x, table(torch.tensor(codes[-1:])))) for x in inputs]
            frames.append(codes)
            prompts = [torch.cat((prompt, torch.tensor([[self.slot, *codes]]))) for prompt in prompts]
        return frames


def tied_head(table):
    head = nn.Linear(table.embedding_dim, table.num_embeddings, bias=False)
    head.weight = table.weight
    return head


class Nano(Speaker):
    def __init__(self, config):
        super().__init__(config)
        blocks = config["gpt2_config"]
        self.end = config["audio_end_token_id"]
        self.transformer = Transformer(blocks, blocks["n_layer"])
        self.transformer.wte = nn.Embedding(blocks["vocab_size"], blocks["n_embd"])
        self.text_lm_head = tied_head(self.transformer.wte)

    def start_frame(self, rows):
        """Whether to stop, and the local transformer's inputs for the first code."""
        hidden = self.transformer(self.transformer.wte(rows[:, 0]) + self.summed_codes(rows))[None]
        logits = self.text_lm_head(self.local_transformer(hidden))
        return logits[self.end] > logits[self.slot], torch.cat(
            (hidden, self.transformer.wte(torch.tensor([self.slot])))
        )


class Qwen3Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config["hidden_size"]
        size = config["head_dim"]
        inner = config["intermediate_size"]
        q_width = config["num_attention_heads"] * size
        kv_width = config["num_key_value_heads"] * size
        self.speeds = config["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        self.input_layernorm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.post_attention_layernorm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.self_attn = projections(q=(width, q_width), k=(width, kv_width), v=(width, kv_width), o=(q_width, width))
        self.self_attn.update({name: nn.RMSNorm(size, config["rms_norm_eps"]) for name in ("q_norm", "k_norm")})
        self.mlp = projections(gate=(width, inner), up=(width, inner), down=(inner, width))

    def forward(self, x):
        attention = self.self_attn
        normed = self.input_layernorm(x)
        size = 2 * len(self.speeds)
        q, k, v = (attention[f"{part}_proj"](normed).view(len(x), -1, size).transpose(0, 1) for part in "qkv")
        turns = torch.polar(torch.ones(()), torch.arange(len(x))[:, None] * self.speeds)
        q, k = (torch.complex(*t.chunk(2, -1)) * turns for t in (attention.q_norm(q), attention.k_norm(k)))
        q, k = (torch.cat((t.real, t.imag), -1) for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + attention.o_proj(mixed.transpose(0, 1).flatten(1))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(F.silu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed))


def projections(**sizes):
    return nn.ModuleDict({f"{name}_proj": nn.Linear(*size, bias=False) for name, size in sizes.items()})


class Small(Speaker):
    """The names of the bridges and of the conditioner are made up, since the real ones are not published."""

    def __init__(self, config, backbone):
        super().__init__(config)
        width = backbone["hidden_size"]
        local_width = config["gpt2_config"]["n_embd"]
        self.transformer = nn.Module()
        self.transformer.embed_tokens = nn.Embedding(backbone["vocab_size"], width)
        self.transformer.layers = nn.Sequential(*(Qwen3Block(backbone) for _ in range(backbone["num_hidden_layers"])))
        self.transformer.norm = nn.RMSNorm(width, backbone["rms_norm_eps"])
        self.text_lm_head = tied_head(self.transformer.embed_tokens)
        self.local_text_lm_head = nn.Linear(local_width, 2, bias=False)
        self.widen = nn.Linear(width, local_width, bias=False)
        self.narrow = nn.Linear(local_width, width, bias=False)
        self.scores = nn.Sequential(nn.Linear(5, 7), nn.SiLU(), nn.Linear(7, width))

    def start_frame(self, rows):
        x = self.transformer.embed_tokens(rows[:, 0]) + self.narrow(self.summed_codes(rows))
        hidden = self.widen(self.transformer.norm(self.transformer.layers(x))[-1:])
        return self.local_text_lm_head(self.local_transformer(hidden)).argmax() == 1, hidden
