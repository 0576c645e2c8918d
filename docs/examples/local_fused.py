"""MOSS-TTS-Local as released, with its local block built from framekiln's modules."""

from local_plain import blocks
from torch import nn

from framekiln.recipes.models import moss_local
from framekiln.recipes.modules import Attention, FusedLinear


class FusedBlock(nn.Module):
    def __init__(self, plain):
        super().__init__()
        own = plain.self_attn
        mlp = plain.mlp
        norms = {"q_norm": own.q_norm.weight, "k_norm": own.k_norm.weight, "eps": own.q_norm.eps}
        self.qkv = FusedLinear(own.q_proj, own.k_proj, own.v_proj, norm=plain.input_layernorm)
        self.attention = Attention(own.k_proj.out_features // plain.size, plain.size, **norms)
        self.out = FusedLinear(own.o_proj)
        self.up = FusedLinear(mlp.gate_proj, mlp.up_proj, norm=plain.post_attention_layernorm, activation="swiglu")
        self.down = FusedLinear(mlp.down_proj)

    def forward(self, x):
        x = self.out(self.attention(self.qkv(x)), residual=x)
        return self.down(self.up(x), residual=x)


def recipe(checkpoint, draft):
    draft.replace("local", map(FusedBlock, blocks(checkpoint)))
    return moss_local.recipe(checkpoint, draft)
