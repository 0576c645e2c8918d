"""Adapters that the peft package makes, saves and merges."""

import json
import warnings

import peft
import torch
from safetensors.torch import save_file


def trained(model, *, spread=0.05, **settings):
    """`model` under a LoRA whose parameters have all moved from their start."""
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):  # peft warns of tied tables
        tuned = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | settings))
    nudge(tuned, spread)
    return tuned


@torch.no_grad()
def nudge(tuned, spread):
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter += spread * torch.randn_like(parameter)


def saved_and_merged(tuned, folder, *, merge=None, **options):
    with warnings.catch_warnings(action="ignore"):
        tuned.save_pretrained(folder, **options)
        return tuned.merge_and_unload(adapter_names=merge).eval()


def write_lora(folder, shapes, **settings):
    """PEFT's two files without peft, for what it would not save. `shapes` gives each module's [out, in]."""
    folder.mkdir(exist_ok=True, parents=True)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for module, (rows, columns) in shapes.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn((4, columns), generator=generator)
        tensors[f"base_model.model.{module}.lora_B.weight"] = torch.randn((rows, 4), generator=generator) / 50
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings))
    return folder
