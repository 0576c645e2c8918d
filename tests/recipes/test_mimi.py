"""Mimi's recipe and the causal convolutions, on the eager programs, against transformers and torch."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import NANO, assert_within, edited_checkpoint

import framekiln
from framekiln.aot.eager import eager_executor
from framekiln.artifacts.manifest import Plan
from framekiln.recipes.checkpoint import StoredCheckpoint
from framekiln.recipes.codecs import mimi
from framekiln.recipes.codecs.convolutions import Convolutions
from framekiln.recipes.codecs.needs import Needs
from framekiln.recipes.draft import Draft, Options
from framekiln.recipes.families import prepare
from framekiln.runtime.codecs.kinds import open_codec
from framekiln.runtime.codecs.protocol import Span
from framekiln.runtime.execution.state import State

CPU = torch.device("cpu")
TINY = {
    "hidden_size": 32,
    "upsample_groups": 32,
    "num_filters": 4,
    "upsampling_ratios": [4, 3],
    "codebook_size": 64,
    "codebook_dim": 16,
    "vector_quantization_hidden_dimension": 16,
    "num_quantizers": 6,
    "num_hidden_layers": 2,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "sliding_window": 10,
}
VARIANTS = {
    "released layout": {},
    "dilated": {"num_residual_layers": 3, "dilation_growth_rate": 3, "kernel_size": 5, "upsample_groups": 4},
    "no projections": {"codebook_dim": 32, "vector_quantization_hidden_dimension": 32, "head_dim": 24},
}


def write_mimi(folder, **config):
    torch.manual_seed(0)
    model = transformers.MimiModel(transformers.MimiConfig(**TINY | config)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("scale", "cluster_usage")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("embed_sum", "bias")):
            tensor.normal_(0, 0.3)
        elif tensor.dim() > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
    model.save_pretrained(folder)
    return model


def eager(draft, codec=None):
    plan = Plan("codec", "float32", None, None, {}, draft.programs, draft.routines, draft.state, codec)
    return eager_executor(plan, CPU, draft.weights.__getitem__)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mimi")
    write_mimi(folder)
    return folder


@pytest.mark.parametrize("codebooks", [1, 4, 6])
@pytest.mark.parametrize("variant", VARIANTS)
def test_both_directions_match_transformers(tmp_path, variant, codebooks):
    reference = write_mimi(tmp_path, **VARIANTS[variant])
    draft = Draft(Options())
    spec = mimi.add_codec(StoredCheckpoint(str(tmp_path)), draft, Needs(codebooks, 64))
    executor = eager(draft, spec)
    codes = torch.randint(64, (29, codebooks))
    with executor.active():
        codec = open_codec(executor, spec, 1, executor.graphs())
        wanted = reference.decode(codes.T[None]).audio_values[0]
        (found,) = codec.decode_many([Span(0, 0, codes)])
        assert_within(found, wanted, 1e-5 * wanted.abs().max().item())
        for samples in (spec.hop, 9 * spec.hop + 1, 16 * spec.hop - 1, 11 * spec.hop + 13):
            waveform = torch.randn((1, samples))
            wanted = reference.encode(waveform[None], num_quantizers=codebooks).audio_codes[0].T
            assert torch.equal(torch.cat(list(codec.encode(waveform))), wanted)


def run_in_chunks(draft, routine, signal, rate, *, mixed):
    """`signal` is [rows, channels]. With `mixed`, each frame of a call is a sequence of its own, as on a GPU."""
    draft.routines["layer"] = routine.calls
    executor = eager(draft)
    state = State(executor.plan, 2, CPU)
    layer = executor.routine("layer", state)
    for ring in state.tensors.values():
        ring.fill_(torch.nan)
    pieces = []
    position = 0
    for frames in (1, 4, 2, 1, 3, 4):
        positions = torch.arange(position, position + (frames if mixed else 1))
        x = signal[position * rate : (position + frames) * rate].contiguous()
        pieces.append(layer(x=x, slots=torch.ones_like(positions), positions=positions)["x"].flatten())
        position += frames
    return torch.cat(pieces)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("rate", "kernel", "options"),
    [
        (1, 3, {}),
        (2, 7, {"groups": 6}),
        (4, 7, {"dilation": 9, "groups": 2}),
        (40, 7, {"dilation": 3}),
        (6, 1, {}),
        (6, 6, {"stride": 3}),
        (2, 6, {"stride": 2, "repeats_edge": True}),
    ],
)
def test_a_convolution_in_any_chunking(rate, kernel, options, mixed):
    stride, dilation, groups = (options.get(name, 1) for name in ("stride", "dilation", "groups"))
    weight, bias, signal = torch.randn((12, 6 // groups, kernel)), torch.randn(12), torch.randn((15 * rate, 6))
    draft = Draft(Options())
    routine = Convolutions(draft, rate, 4)
    routine.convolve("layer", weight, bias, activation="elu", **options)
    mode = "replicate" if options.get("repeats_edge") else "constant"
    padded = F.pad(F.elu(signal).T[None], ((kernel - 1) * dilation + 1 - stride, 0), mode)
    wanted = F.conv1d(padded, weight, bias, stride, 0, dilation, groups)[0].T
    assert_within(run_in_chunks(draft, routine, signal, rate, mixed=mixed), wanted.flatten(), 2e-5)
    assert routine.rate * 15 == len(wanted)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(("kernel", "stride", "groups"), [(2, 2, 1), (10, 5, 1), (9, 3, 3)])
def test_a_transposed_convolution_in_any_chunking(kernel, stride, groups, mixed):
    weight, bias, signal = torch.randn((6, 9 // groups, kernel)), torch.randn(9), torch.randn((15, 6))
    draft = Draft(Options())
    routine = Convolutions(draft, 1, 4)
    routine.upsample("layer", weight, bias, stride=stride, groups=groups)
    wanted = F.conv_transpose1d(signal.T[None], weight, bias, stride, groups=groups)[0].T[: 15 * stride]
    assert_within(run_in_chunks(draft, routine, signal, 1, mixed=mixed), wanted.flatten(), 2e-5)


def test_any_causal_codec_serves_a_model_with_its_codebooks(tiny):
    plan = prepare(str(NANO / "checkpoint"), Options(codec=str(tiny))).plan
    assert (plan.codec.kind, plan.codec.codebooks, plan.codec.hop) == ("causal", 6, 24)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"codebook_size": 128}, "6 codebooks of 128, and the model makes 6 of 64"),
        ({"num_quantizers": 5}, "5 codebooks of 64, and the model makes 6 of 64"),
        ({"use_causal_conv": False}, "must be causal"),
        ({"pad_mode": "reflect"}, "pad_mode"),
        ({"frame_rate": 50}, "frame_rate"),
        ({"num_key_value_heads": 1}, "a key for each head"),
        ({"num_hidden_layers": 1}, r"does not use: decoder_transformer\.layers\.1"),
        ({"model_type": "encodec"}, "not a MOSS audio tokenizer or Mimi"),
    ],
)
def test_a_codec_that_does_not_fit_is_refused(tiny, tmp_path, config, message):
    codec = edited_checkpoint(tiny, tmp_path / "codec", lambda values: values.update(config))
    with pytest.raises(framekiln.Error, match=message):
        framekiln.build(NANO / "checkpoint", tmp_path / "bundle", codec=codec, device="cpu")


def test_mimi_is_no_model_to_build(tiny, tmp_path):
    with pytest.raises(framekiln.Error, match="is a codec"):
        framekiln.build(tiny, tmp_path / "bundle", device="cpu")


def test_the_released_shape_needs_no_download(run, tmp_path):
    voice = NANO.with_name("kiln-voice") / "checkpoint"
    planned = run("build", voice, "-o", tmp_path / "bundle", "--random-weights", "--dry-run", "--json")
    assert "codec.residual" in {item["artifact"] for item in json.loads(planned.out)}
