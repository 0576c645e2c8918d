"""Another package's recipe: the manual's example, installed as the manual says."""

import tomllib

import pytest
from support import documented
from support.text_models import QUESTIONS, Reference, write_checkpoint

import framekiln
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a module and its entry points on the path, as pip would."""

    def install(module, source, points):
        about = tmp_path / "site" / f"{module}-1.0.dist-info"
        about.mkdir(parents=True)
        (about.parent / f"{module}.py").write_text(source)
        (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        lines = [f"[{group}]\n{name} = {value}\n" for group, own in points.items() for name, value in own.items()]
        (about / "entry_points.txt").write_text("".join(lines))
        monkeypatch.syspath_prepend(about.parent)

    return install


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
