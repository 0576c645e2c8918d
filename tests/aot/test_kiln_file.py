"""Kiln files, and dry runs."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CODEC, DOCS, NANO, documented, keys_of

import framekiln
from framekiln.aot.build import outline
from framekiln.aot.kiln_file import read_kiln_file
from framekiln.artifacts.store import Store

MATRIX = """\
format = 1

[defaults]
device = "cpu"
batch = [1, 3]

[presets.greedy]
temperature = 0

[[bundle]]  # two models in two contexts
model = ["acme/first", "acme/second"]
context = [
    128,
    256,
]
sampling = ["greedy", "dynamic"]
output = "out/{model}-{context}"

[[bundle]]
model = "acme/third"
batch = 8
output = "out/drei ü"
"""


def read(folder, text, **how):
    (folder / "kiln.toml").write_text(text, **{"encoding": "utf-8"} | how)
    return read_kiln_file(folder / "kiln.toml")


def test_lists_multiply_into_bundles_or_go_into_one(tmp_path):
    orders = read(tmp_path, MATRIX)
    names = ["first-128", "first-256", "second-128", "second-256", "drei ü"]
    assert [order.output for order in orders] == [tmp_path / "out" / name for name in names]
    assert [(order.model, order.options.context, order.batches) for order in orders[3:]] == [
        ("acme/second", 256, (1, 3)),
        ("acme/third", None, (8,)),
    ]
    assert orders[0].sampling == [{"temperature": 0, "stop_temperature": 0}, {}]
    assert read(tmp_path, MATRIX, encoding="utf-8-sig", newline="\r\n") == orders


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch = 8", "bacth = 8", "line 21: Unknown key 'bacth'. Did you mean 'batch'"),
        ("context = [", "contexts = [", "line 12: .*Did you mean 'context'"),
        ("[defaults]", "[default]", "line 3: .*Did you mean 'defaults'"),
        ("temperature = 0", "temprature = 0", "line 8: .*Did you mean 'temperature'"),
        ("temperature = 0", "temperature = -1", "line 8: temperature must be"),
        ('["greedy",', '["gready",', "line 16: .*Did you mean 'greedy'"),
        ("batch = 8", 'batch = "8"', "line 21: batch has the wrong type"),
        ("batch = 8", "batch = 800", "line 21: .*from 1 to 512"),
        ("batch = 8", "batch = []", "line 21: batch is empty"),
        ('"cpu"', '"gpu"', "line 4: Unknown device"),
        ("-{context}", "", "line 10: Two bundles would be written"),
        ("-{context}", "-{contxt}", "line 17: .*Did you mean 'context'"),
        ("drei ü", "first-128/inner", "line 19: Two bundles"),
        ("drei ü", "{dtype}", "line 19: .*does not set"),
        ('model = "acme/third"', "", "line 19: This bundle has no model"),
        ("format = 1", "format = 2", "line 1: .*upgrade"),
        ("format = 1", "batch = 1", "line 1: batch belongs in a table"),
        ("batch = 8", "batch = 8 8", "not valid TOML.*line 21"),
        (MATRIX, "", "No bundle is listed"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_answered_with_its_line(tmp_path, old, new, message, newline):
    with pytest.raises(framekiln.Error, match=message):
        read(tmp_path, MATRIX.replace(old, new), newline=newline)


VALUES = st.recursive(
    st.sampled_from(["0", "-1", "3", "1e400", "nan", "true", "2026-01-01", "9" * 30, '""', '"cpu"', '"{"', '"\\u0000"'])
    | st.text(max_size=300).map(json.dumps),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]") | inner.map("{{a = {}}}".format)
    ),
    max_leaves=4,
)
KEYS = (
    "model output codec device dtype backend context batch sampling quantize only random_weights presets bundle top_k"
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.integers(0, 22), st.booleans(), st.sampled_from(KEYS.split()), VALUES)
def test_any_line_anywhere_is_read_or_refused(tmp_path_factory, at, replaces, key, value):
    lines = MATRIX.splitlines()
    lines[at : at + replaces] = [f"{key} = {value}"]
    with suppress(framekiln.Error):
        orders = read(tmp_path_factory.getbasetemp(), "\n".join(lines))
        assert len({order.output for order in orders}) == len(orders) > 0
        assert all(1 <= size <= 512 for order in orders for size in order.batches)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(0, len(MATRIX)), st.binary(max_size=3), st.integers(0, 9))
def test_any_change_of_bytes_is_read_or_refused(tmp_path_factory, at, inserted, removed):
    path, good = tmp_path_factory.getbasetemp() / "kiln.toml", MATRIX.encode()
    path.write_bytes(good[:at] + inserted + good[at + removed :])
    with suppress(framekiln.Error):
        assert read_kiln_file(path)


@pytest.mark.parametrize("example", sorted((DOCS / "examples").glob("*.toml")), ids=lambda path: path.stem)
def test_the_examples_plan_their_models(tmp_path, example, monkeypatch):
    monkeypatch.setattr("framekiln.aot.machine.memory", lambda: 2**40)
    text = example.read_text().replace("[[bundle]]", "[[bundle]]\nrandom_weights = true").replace('"cuda"', '"cpu"')
    assert all(outline(order) for order in read(tmp_path, text))


def test_weights_are_the_models_or_beside_the_file_and_never_either(tmp_path):
    for name in ("tuned/model.safetensors", "tuned/step-9.pt", "model.safetensors", "later/model.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def weights(name):
        (order,) = read(tmp_path, f'[[bundle]]\nmodel = "tuned"\noutput = "out"\nweights = "{name}"')
        return order.options.weights

    assert weights("step-9.pt") == "step-9.pt"
    for name in ("./model.safetensors", "tuned/model.safetensors", "later"):
        assert weights(name) == str(tmp_path / name)
    with pytest.raises(framekiln.Error, match="both beside this file and in"):
        weights("model.safetensors")


def test_the_manual_s_example(tmp_path):
    assert len(read(tmp_path, documented("building.md", "toml"))) == 4


@pytest.fixture
def project(cpu_bundle, text_bundle, text_checkpoint, tmp_path):
    """A kiln file whose programs are all in the store, beside its models."""
    folder = tmp_path / "mein Projekt ü"
    for source, name in ((NANO / "checkpoint", "nano"), (CODEC / "checkpoint", "codec"), (text_checkpoint, "qwen3")):
        shutil.copytree(source, folder / name)
    nano = 'model = "nano"\ncodec = "codec"\ncontext = 256\nbatch = [1, 3]'
    text = f'[defaults]\ndevice = "cpu"\noutput = "out/{{model}}"\n[[bundle]]\n{nano}\n[[bundle]]\nmodel = "qwen3"\n'
    (folder / "kiln.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return folder


def test_building_a_recipe_file(run, project, cpu_bundle, text_bundle, monkeypatch):
    assert framekiln.build_all(project / "kiln.toml") == [project / "out" / "nano", project / "out" / "qwen3"]
    assert [keys_of(project / "out" / name) for name in ("nano", "qwen3")] == [
        keys_of(cpu_bundle),
        keys_of(text_bundle),
    ]
    monkeypatch.chdir(project)
    assert json.loads(run("build", "--json").out)["bundles"] == ["out/nano", "out/qwen3"]
    assert "--dtype goes with a MODEL" in run("build", "--dtype", "float16", status=2).err
    monkeypatch.chdir(project / "out")
    assert "Cannot read kiln.toml" in run("build", status=2).err


def test_a_bad_model_anywhere_stops_the_file_before_any_bundle(project):
    (project / "qwen3" / "config.json").write_text("{}")
    with pytest.raises(framekiln.Error, match="Unknown model type"):
        framekiln.build_all(project / "kiln.toml")
    assert not (project / "out").exists()


def test_a_dry_run_says_what_would_compile_and_why(run, project):
    more = "".join(f'[[bundle]]\nmodel = "qwen3"\nbatch = 5\noutput = "{name}"\n' for name in ("a", "b"))
    with (project / "kiln.toml").open("a") as file:
        file.write(more)
    planned = json.loads(run("build", project / "kiln.toml", "--dry-run", "--json").out)
    assert [(item["artifact"], item["why"]) for item in planned if item["why"] != "in the store"] == [
        ("backbone.step (batch 5)", "changed: batch 1 -> 5"),
        ("token.head (batch 5)", "changed: batch 1 -> 5"),
        ("backbone.step (batch 5)", f"compiled for {project / 'a'}"),
        ("token.head (batch 5)", f"compiled for {project / 'a'}"),
    ]
    assert "Would compile 2 of 29 programs" in run("build", project / "kiln.toml", "--dry-run").out
    assert not [item for item in planned if item["compiles"] and Store.default().has(item["key"])]
    assert sorted(path.name for path in project.iterdir()) == ["codec", "kiln.toml", "nano", "qwen3"]
