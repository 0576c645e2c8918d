"""`--codec-dtype`, on the eager programs and in a GPU's bundle."""

import pytest
import torch
from support import CODEC, NANO, TEXT, edited_checkpoint

import framekiln
from framekiln.aot.codec_dtype import LEAST_DB, measured, presumed
from framekiln.aot.kiln_file import read_kiln_file
from framekiln.aot.order import Order
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare

CPU = torch.device("cpu")


def read(codec=CODEC / "checkpoint"):
    return prepare(str(NANO / "checkpoint"), Options(codec=str(codec)))


def chosen(prepared, choice):
    said = []
    return measured(prepared, choice, CPU, said.append).plan.codec, " ".join(said)


@pytest.fixture(scope="module")
def exact():
    return read()


def test_only_the_transformers_matrices_and_rings_are_halved(exact):
    half = presumed(exact, "bfloat16")
    changed = {name for name, weight in half.weights.items() if weight.dtype != exact.weights[name].dtype}
    assert {name.rpartition(".")[2] for name in changed} == {"qkv", "out", "up", "down"}
    assert {name.split(".")[1] for name in changed} == {"encoder", "decoder"}
    rings = [spec.dtype for name, spec in half.plan.state.items() if name.startswith("codec.")]
    assert set(rings) == {"bfloat16"}
    assert exact.plan.codec.dtype == "float32"


def test_auto_takes_half_precision_and_records_what_it_measured(exact):
    codec, said = chosen(exact, "auto")
    assert (codec.dtype, codec.half_precision_db > LEAST_DB) == ("float16", True)
    assert f"{codec.half_precision_db} dB" in said
    coarser = chosen(exact, "bfloat16")[0].half_precision_db
    assert 12 < codec.half_precision_db - coarser < 24  # three bits


def test_auto_keeps_float32_below_the_bound_and_a_choice_is_warned_of(exact, monkeypatch):
    monkeypatch.setattr("framekiln.aot.codec_dtype.LEAST_DB", 120.0)
    codec, said = chosen(exact, "auto")
    assert (codec.dtype, "Keeping the codec in float32" in said) == ("float32", True)
    assert codec.half_precision_db < 120
    codec, said = chosen(exact, "float16")
    assert (codec.dtype, said.startswith("warning")) == ("float16", True)


def test_weights_that_overflow_half_precision(tmp_path):
    def enlarge(tensors):
        name = next(name for name in tensors if name.startswith("decoder") and "layer_scale_2" in name)
        tensors[name] = tensors[name] * 1e9

    large = read(edited_checkpoint(CODEC / "checkpoint", tmp_path / "codec", tensors=enlarge))
    codec, said = chosen(large, "auto")
    assert (codec.dtype, codec.half_precision_db, "overflows" in said) == ("float32", None, True)
    with pytest.raises(framekiln.Error, match="bfloat16 or float32"):
        chosen(large, "float16")


def test_a_build_with_no_codec_refuses_a_dtype_for_it():
    bare = read("none")
    assert chosen(bare, "auto") == (None, "")
    with pytest.raises(framekiln.Error, match="no use for --codec-dtype"):
        chosen(bare, "float16")


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({"device": "cuda"}, "auto"),
        ({"device": "cuda", "dtype": "float32"}, "float32"),
        ({"device": "cpu", "dtype": "bfloat16"}, "float32"),
        ({"device": "cpu", "codec_dtype": torch.float16}, "float16"),
    ],
)
def test_the_default(given, wanted):
    assert Order.check("model", "bundle", **given).codec_dtype == wanted


def test_a_kiln_file_takes_it_and_a_wrong_one_is_refused(tmp_path, run):
    file = tmp_path / "kiln.toml"
    file.write_text('[[bundle]]\nmodel = "a/b"\noutput = "b"\ncodec_dtype = "bfloat16"\n')
    assert [order.codec_dtype for order in read_kiln_file(file)] == ["bfloat16"]
    command = ("build", NANO / "checkpoint", "--codec", CODEC / "checkpoint", "-o", tmp_path / "b", "--device", "cpu")
    assert "float16" in run(*command, "--codec-dtype", "half", status=2).err
    assert "ONNX Runtime" in run(*command, "--codec-dtype", "bfloat16", "--backend", "onnx", status=2).err


@pytest.mark.gpu
def test_a_gpu_build_takes_half_precision_and_its_samples_do_not_depend_on_the_load(built, nano_options):
    bundle = built("nano-half", NANO / "checkpoint", device="cuda", **nano_options | {"dtype": "bfloat16"})
    described = framekiln.inspect(bundle)
    assert (described["codec_dtype"], described["codec"]["half_precision_db"] > LEAST_DB) == ("float16", True)
    assert all(check.passed for check in framekiln.verify(bundle, against=NANO / "checkpoint"))
    model = framekiln.load(bundle, slots=8)
    voice = model.encode_voice(NANO / "reference.wav")
    given = {"voice": voice, "min_frames": 60, "max_frames": 60}
    assert torch.equal(*(model.generate(TEXT, seed=0, **given).codes for _ in range(2)))  # the second finds its voice
    handles = [model.submit(TEXT, seed=seed, **given) for seed in range(8)]
    for handle in handles:
        streamed = torch.cat([piece.waveform for piece in handle], dim=1)
        assert torch.equal(streamed, model.decode(handle._requests[0].job.frames(0)).waveform)
