from modeling import Conditioner, LocalBlock

from framekiln.recipes.conditioning import with_conditioning
from framekiln.recipes.models import moss_local
from framekiln.recipes.modules import load


def recipe(checkpoint, draft):
    config = checkpoint.config
    prefixes = [f"local_transformer.layers.{index}" for index in range(config["local_num_layers"])]
    draft.replace("local", [load(LocalBlock(config), checkpoint, prefix) for prefix in prefixes])
    conditioner = load(Conditioner(config), checkpoint, "conditioner")
    plan = moss_local.recipe(checkpoint, draft)
    return with_conditioning(draft, plan, conditioner, size=config["style_size"], speakers=config["speakers"])
