"""Another package's recipe: the manual's example, installed as the manual says."""

import re
import sys
import tomllib

import pytest
from support import DOCS, documented
from support.text_models import QUESTIONS, Reference, write_checkpoint

import framekiln
from framekiln.aot.matrix import dry_run
from framekiln.aot.order import Order
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare


def test_the_documented_recipe(install, tmp_path):
    checkpoint, lines = write_checkpoint(tmp_path / "phi3", "phi3", pad_token_id=None), []
    with pytest.raises(framekiln.Error, match="Unknown model type 'phi3'"):
        framekiln.build(checkpoint, tmp_path / "bundle", device="cpu")
    points = tomllib.loads(documented("recipes.md", "toml"))["project"]["entry-points"]
    install("framekiln_phi3", documented("recipes.md", "python"), points)
    model = framekiln.load(framekiln.build(checkpoint, tmp_path / "bundle", device="cpu", progress=lines.append))
    assert "Using the recipe framekiln_phi3:recipe" in lines
    reference = Reference(checkpoint)
    wanted = reference.greedy(reference.prompt(QUESTIONS[0]), 32).tolist()
    assert model.generate(QUESTIONS[0], max_tokens=32, stop_ids=[]).tokens.tolist() == wanted


@pytest.mark.compiles
def test_a_recipe_brings_a_program_named_like_a_built_in(install, tmp_path):
    source = re.findall(r"```python\n(.*?)```", (DOCS / "recipes.md").read_text(), re.DOTALL)[1]
    source = source.replace("PostNormBlock", "StepBlock")
    install("framekiln_olmo2", source, {"framekiln.recipes": {"olmo2": "framekiln_olmo2:recipe"}})
    checkpoint = write_checkpoint(tmp_path / "olmo2", "olmo2", pad_token_id=None)
    options = {"device": "cpu", "backend": "onnx"}

    def keys():
        return {item.artifact: item.key for item in dry_run([Order.check(checkpoint, tmp_path / "none", **options)])}

    bundle = framekiln.build(checkpoint, tmp_path / "bundle", **options)
    before = keys()
    module = tmp_path / "site" / "framekiln_olmo2.py"
    module.write_text(source.replace("x = x + norm", "x = x - norm"))
    assert {name for name, _ in keys().items() - before.items()} == {"backbone.prefill", "backbone.step (batch 1)"}

    module.unlink()
    del sys.modules["framekiln_olmo2"]
    model = framekiln.load(bundle)
    kinds = {program.kind for program in model.manifest.plan.programs.values()}
    assert kinds == {"Embed", "Head", "framekiln_olmo2:StepBlock"}
    reference = Reference(checkpoint)
    wanted = reference.greedy(reference.prompt(QUESTIONS[0]), 32).tolist()
    assert model.generate(QUESTIONS[0], max_tokens=32, stop_ids=[]).tokens.tolist() == wanted
    assert all(check.passed for check in framekiln.verify(bundle))
    with pytest.raises(framekiln.Error, match=r"Cannot load framekiln_olmo2:StepBlock.*Install"):
        framekiln.build(bundle, tmp_path / "wider", batch=2, **options)


@pytest.mark.parametrize(
    ("module", "source", "message"),
    [
        ("broken", "import absent", "Cannot load broken:recipe"),
        ("careless", "def recipe(checkpoint, draft): pass", "not a Plan"),
    ],
)
def test_a_faulty_recipe_is_named(install, text_checkpoint, module, source, message):
    install(module, source, {"framekiln.recipes": {"qwen3": f"{module}:recipe"}})
    with pytest.raises(framekiln.Error, match=message):
        prepare(str(text_checkpoint), Options())


def test_two_recipes_for_one_model_type(install, text_checkpoint):
    for module in ("first", "second"):
        install(module, "", {"framekiln.recipes": {"qwen3": f"{module}:recipe"}})
    with pytest.raises(framekiln.Error, match="first:recipe and second:recipe"):
        prepare(str(text_checkpoint), Options())
