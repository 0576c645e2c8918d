"""A recipe in a file: what it may import and define, and how its faults are told."""

import re
import sys

import pytest
from support import DOCS, NANO
from support.text_models import write_checkpoint

import framekiln
from framekiln.aot.backends.pool import module_command
from framekiln.aot.matrix import dry_run
from framekiln.aot.order import Order
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare

RECIPE = """\
from framekiln.recipes.models import moss_nano

def recipe(checkpoint, draft):
    plan = moss_nano.recipe(checkpoint, draft)  # é
    return plan
"""


@pytest.fixture(autouse=True)
def import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def plan_by(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return prepare(str(NANO / "checkpoint"), Options(codec="none", recipe=str(file)), outline=True).plan


@pytest.mark.parametrize("name", ["my recipe.v2.py", "json.py", "recipe"])
def test_a_file_may_have_any_name_and_come_from_windows(tmp_path, name):
    assert plan_by(tmp_path / name, RECIPE.replace("\n", "\r\n").encode("utf-8-sig")).family == "moss-tts-nano"
    assert hasattr(sys.modules["json"], "dumps")


def test_each_recipe_imports_the_files_beside_it(tmp_path):
    source = "import beside\n" + RECIPE.replace("    plan =", "    draft.unused.append(beside.NAME)\n    plan =")
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "beside.py").write_text(f"NAME = {name!r}")
        assert plan_by(tmp_path / name / "recipe.py", source).unused[0] == name


def test_a_file_beside_it_that_another_module_hides_is_named(tmp_path):
    (tmp_path / "wave.py").touch()
    with pytest.raises(framekiln.Error, match=r"imports wave, and that is .* not the file beside it"):
        plan_by(tmp_path / "mine.py", f"import wave\n{RECIPE}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no function recipe"),
        ("\ndef recipe(", r"mine\.py:2 is not Python"),
        (RECIPE.encode("utf-16"), "is not Python in UTF-8"),
        ("\nimport absent", r"mine\.py:2 \(`import absent`\): ModuleNotFoundError"),
        ("raise SystemExit(2)", "SystemExit: 2"),
        (RECIPE.replace("return plan", "return plan.x"), r"mine\.py:5 \(`return plan.x`\): AttributeError"),
        (RECIPE.replace("return plan", "pass"), "must return the plan"),
        (RECIPE.replace("return plan", "draft.replace('local', [])"), "too late to replace local"),
        (RECIPE.replace("plan =", "draft.replace('locl', []); plan ="), "Did you mean 'local'"),
        (RECIPE.replace("plan =", "draft.replace('local', []); plan ="), "gives local no layers"),
        (RECIPE.replace("plan =", "draft.replace('code.head', []); plan ="), "too few modules"),
        (RECIPE.replace("plan =", "draft.replace('embed', len); plan ="), "Give a torch.nn.Module"),
        (
            f"{RECIPE}from framekiln.runtime.families.speech import SpeechPrompts\nclass Mine(SpeechPrompts): ...",
            "prompt builder Mine, which runs wherever the bundle does",
        ),
    ],
)
def test_a_fault_is_named(tmp_path, content, message):
    with pytest.raises(framekiln.Error, match=message):
        plan_by(tmp_path / "mine.py", content)


@pytest.mark.parametrize("name", ["absent.py", ""])
def test_an_unreadable_file_is_named(tmp_path, name):
    with pytest.raises(framekiln.Error, match="Cannot read the recipe"):
        prepare(str(NANO / "checkpoint"), Options(recipe=str(tmp_path / name)))


def test_a_definition_in_the_file_is_keyed_by_its_source_and_within_the_compilers_reach(tmp_path):
    source = re.findall(r"```python\n(.*?)```", (DOCS / "recipes.md").read_text(), re.DOTALL)[1]
    checkpoint = write_checkpoint(tmp_path / "olmo2", "olmo2", pad_token_id=None)

    def keys(name, content):
        (tmp_path / name).write_text(content)
        order = Order.check(checkpoint, tmp_path / "none", device="cpu", recipe=tmp_path / name)
        return {item.artifact: item.key for item in dry_run([order])}

    source = "from beside import SIGN\n" + source.replace("x = x + norm", "x = x + SIGN * norm")
    (tmp_path / "beside.py").write_text("SIGN = 1")
    before = keys("mine.py", source)
    (tmp_path / "beside.py").write_text("SIGN = -1")
    after = keys("mine.py", source)
    assert {name for name, _ in after.items() - before.items()} == {"backbone.prefill", "backbone.step (batch 1)"}
    assert module_command("aot.backends.worker")[1]["PYTHONPATH"].endswith(str(tmp_path))
    with pytest.raises(framekiln.Error, match=r"must import PostNormBlock.*Rename the file"):
        keys("my-recipe.py", source)
