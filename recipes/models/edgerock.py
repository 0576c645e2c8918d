"""EdgeRock: Qwen3.5 whose attention layers have a sliding window and a memory bank, so that no state grows."""

from functools import partial
from typing import Annotated

import msgspec
import torch

from ...artifacts.manifest import Index, Plan, TensorSpec
from ..checkpoint import Checkpoint
from ..draft import Draft, floats
from ..layers import Size, linear
from ..programs import MemoryBlock
from ..stacks import Layer
from . import qwen3_5
from .qwen3_5 import rope_order

REVISION = "qwen35-text-original-gdn-swa-independent-gqa-memory-v1"
RELEASED = {
    "rockmatrix-ai/EdgeRock": {
        **qwen3_5.RELEASED["Qwen/Qwen3.5-4B"],
        "model_type": "edgerock",
        "fixed_memory_revision": REVISION,
        "fixed_memory_swa_layers": list(range(3, 32, 4)),
        "fixed_memory_swa_window": 1024,
        "independent_memory": {
            "capacity": 1024,
            "max_commit_chunk": 256,
            "admission_rank": 256,
            "writer_intermediate_size": 2560,
        },
    }
}
_TEMPLATE = qwen3_5.TURNS.replace("CONTENT", "message.content")
_Records = Annotated[int, msgspec.Meta(ge=1, le=2**14)]


class _Memory(msgspec.Struct):
    capacity: _Records
    max_commit_chunk: _Records
    admission_rank: _Records
    writer_intermediate_size: Size


class Config(qwen3_5.Config, kw_only=True):
    fixed_memory_revision: str
    fixed_memory_swa_layers: list[Index]
    fixed_memory_swa_window: Size
    independent_memory: _Memory

    @property
    def block(self) -> int:
        """The records that are committed together."""
        return min(self.independent_memory.max_commit_chunk, self.fixed_memory_swa_window)


def recipe(checkpoint: Checkpoint, draft: Draft) -> Plan:
    config = checkpoint.read_config(Config)
    if config.fixed_memory_revision != REVISION:
        raise checkpoint.unsupported(f"fixed_memory_revision must be {REVISION}")
    if sorted(config.fixed_memory_swa_layers) != config.attending:
        raise checkpoint.unsupported("fixed_memory_swa_layers must list exactly the full_attention layers")
    context = draft.options.context_within(config.max_position_embeddings, 32768)
    full = max(config.fixed_memory_swa_window, config.independent_memory.capacity)
    window = (full // config.block + 1) * config.block
    layer = partial(_layer, checkpoint, draft, config)
    return qwen3_5.hybrid_model(
        checkpoint, draft, "edgerock", config, context, layer, template=_TEMPLATE, window=window
    )


def _layer(checkpoint: Checkpoint, draft: Draft, config: Config, prefix: str) -> Layer:
    heads = config.num_attention_heads
    groups = config.num_key_value_heads
    size = config.head_dim
    width = config.hidden_size
    memory = config.independent_memory
    module = f"{prefix}.memory"
    layer = qwen3_5.attention_layer(checkpoint, prefix, config)

    def take(name: str, *shape: int) -> torch.Tensor:
        return checkpoint.take(f"{module}.{name}", *shape)

    # A record is kv(u + down(inner)). That is linear, so kv joins the other products of u, and folds into down.
    q = rope_order(take("q_proj.weight", heads * size, width), config)
    k, v = (take(f"{part}_proj.weight", groups * size, width) for part in "kv")
    kv = torch.cat((rope_order(k, config), v))
    inner = memory.writer_intermediate_size
    writer = {f"{module}.write_gate_proj": inner, f"{module}.write_up_proj": inner}
    matrices = {
        "bank_qkv": torch.cat((q, kv, take("admission_down.weight", memory.admission_rank, width))),
        **linear(checkpoint, "bank_up", writer, width, False),
        "bank_down": kv.float() @ take("write_down_proj.weight", width, inner).float(),
        "bank_out": take("o_proj.weight", width, heads * size),
    }
    exact = {
        "bank_norm": checkpoint.take_gain(f"{module}.input_norm.weight", width),
        **{f"bank_{name}": gain for name, gain in qwen3_5.head_norms(checkpoint, module, config).items()},
        "gate": rope_order(take("read_gate_weight", heads, size).float().T, config).T * size**-0.5,
        "gate_bias": take("read_gate_bias", heads),
        "gate_scale": 2 * take("read_scale", heads).float().tanh(),
        "admission": take("admission_up.weight", groups, memory.admission_rank),
    }
    room = memory.capacity + config.block
    records = TensorSpec(draft.options.dtype, ("slots", groups, room, size))
    ring = TensorSpec(draft.options.dtype, ("slots", groups, config.fixed_memory_swa_window, size))
    bank = {"bank_keys": records, "bank_values": records, "scores": floats("slots", groups, room)}
    block = partial(MemoryBlock, capacity=memory.capacity)
    state = {"keys": ring, "values": ring, **bank}
    return Layer({**layer.tensors, **matrices}, block, {**layer.exact, **exact}, state, kv_cache=False, name=layer.name)
