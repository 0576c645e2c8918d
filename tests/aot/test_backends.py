"""ONNX and TensorRT, and choosing between back ends. Each family's file has its fixture cases through ONNX."""

import json
import sys

import onnx
import pytest
import torch
from safetensors.numpy import load_file
from support import LOCAL, NANO, NANO_DATA, TEXT, V15, documented, edited_bundle, edited_checkpoint

import framekiln
from framekiln.aot import selection
from framekiln.aot.backends import tensorrt
from framekiln.aot.backends.compiling import obtain, plan_build, tasks_of
from framekiln.aot.backends.onnx_export import to_onnx
from framekiln.aot.backends.torch_tensorrt import ROUTE, installed
from framekiln.artifacts.bundle import Bundle
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.runtime.execution import tensorrt as engines
from framekiln.runtime.execution.loader import step_spans
from framekiln.runtime.execution.onnx import OnnxRunner

SHORT = {"seed": 2, "temperature": 3, "min_frames": 9, "max_frames": 9}


@pytest.fixture(scope="module")
def options(nano_options):
    return nano_options | {"device": "cpu", "batch": 1}


@pytest.fixture(scope="module")
def onnx_bundle(built, options):
    return built("nano", NANO / "checkpoint", backend="onnx", **options)


def backends_of(bundle):
    return {item.program: item.backend for item in Bundle.open(bundle).manifest.builds[-1].artifacts}


def test_onnx_draws_what_inductor_draws_on_any_processor(onnx_bundle, cpu_nano, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    assert torch.equal(
        framekiln.load(onnx_bundle).generate(TEXT, **SHORT).codes, cpu_nano.generate(TEXT, **SHORT).codes
    )


def test_onnx_files_are_standard_and_hold_no_weights_or_paths(onnx_bundle):
    import onnx

    for path in (onnx_bundle / "programs").iterdir():
        model = onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
        assert {node.domain for node in model.graph.node} == {""}
        assert sum(tensor.ByteSize() for tensor in model.graph.initializer) < 4000
        assert b".py" not in path.read_bytes()


def test_onnx_compiles_and_rebinds_with_no_compiler(onnx_bundle, options, tmp_path, no_compiler):
    lines = []
    bundle = framekiln.build(onnx_bundle, tmp_path / "bundle", pin={"top_k": 1}, progress=lines.append)
    assert "Compiling 1 programs; 12 more are compiled already" in lines
    tuned = edited_checkpoint(
        NANO / "checkpoint-safetensors", tmp_path / "tuned", tensors=lambda t: t["transformer.ln_f.weight"].neg_()
    )
    assert all(check.passed for check in framekiln.verify(framekiln.rebind(bundle, tuned, bundle), against=tuned))


def test_the_documented_driver_needs_only_onnx_runtime(onnx_bundle):
    example = {}
    exec(documented("backends.md", "python"), example)
    weights, rows = load_file(onnx_bundle / "weights.safetensors"), NANO_DATA["plain_en.input"].numpy()
    found = example["hidden_states"](onnx_bundle, weights, rows[:12])
    torch.testing.assert_close(torch.from_numpy(found), NANO_DATA["plain_en.global_hidden"][:12], atol=1e-4, rtol=0)


def test_onnx_programs_are_the_fallback_of_native_ones(cpu_bundle, onnx_bundle, options, tmp_path, monkeypatch):
    bundle = framekiln.build(onnx_bundle, tmp_path / "bundle", backend="inductor", device="cpu")
    assert [list(build["backends"]) for build in framekiln.inspect(bundle)["builds"]] == [["onnx"], ["inductor"]]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", None)
        wanted = framekiln.load(bundle).generate(TEXT, **SHORT).codes
        with pytest.raises(framekiln.Error, match=r"needs onnxruntime\. Install framekiln's `onnx` extra"):
            framekiln.load(onnx_bundle)
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    monkeypatch.delattr(torch._C._aoti, "AOTIModelPackageLoader")
    assert torch.equal(framekiln.load(bundle).generate(TEXT, **SHORT).codes, wanted)


@pytest.mark.parametrize(
    ("given", "absent", "message"),
    [
        ({"backend": "onnx", "dtype": "bfloat16"}, (), "--dtype float32"),
        ({"backend": "onnx"}, ("onnxruntime",), "`onnx` extra"),
        ({"backend": "tensorrt"}, (), "runs on a GPU"),
        ({"backend": "auto"}, ("onnxruntime",), r"C\+\+ compiler.*`onnx` extra"),
    ],
)
def test_what_a_back_end_refuses(options, tmp_path, monkeypatch, no_compiler, given, absent, message):
    for module in absent:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(framekiln.Error, match=message):
        framekiln.build(NANO / "checkpoint", tmp_path / "bundle", **options | given)


def test_auto_keeps_the_fastest_of_each_program(run, text_checkpoint, text_bundle, tmp_path):
    printed = run("build", text_checkpoint, "-o", tmp_path / "b", "--backend", "auto", "--device", "cpu")
    assert "Not trying tensorrt" in printed.err
    (build,) = Bundle.open(tmp_path / "b").manifest.builds
    for artifact in build.artifacts:
        times = build.timings[artifact.name]
        assert set(times) == {"inductor", "onnx"}
        assert 0 < times[artifact.backend] == min(times.values())
    assert len(list((tmp_path / "b" / "programs").iterdir())) == 4
    assert "onnx, ms" in run("inspect", tmp_path / "b").out
    assert json.loads(run("diff", text_bundle, tmp_path / "b", "--seconds", 0, "--json").out)["passed"]


def test_auto_mixes_back_ends(text_checkpoint, tmp_path, monkeypatch):
    times = iter([1, 9, 1, 9, 5, 5, 5, 5])
    monkeypatch.setattr(selection, "_time", lambda *_: next(times))
    bundle = framekiln.build(text_checkpoint, tmp_path / "bundle", backend="auto", device="cpu")
    assert list(backends_of(bundle).values()) == ["inductor", "onnx", "inductor", "onnx"]
    assert all(check.passed for check in framekiln.verify(bundle))


def test_auto_passes_over_a_back_end_that_is_wrong(text_checkpoint, tmp_path, monkeypatch):
    def slightly_off(runner, inputs):
        first, *rest = right(runner, inputs)
        return [1.01 * first, *rest]

    right, lines = OnnxRunner._run, []
    monkeypatch.setattr(OnnxRunner, "_run", slightly_off)
    bundle = framekiln.build(text_checkpoint, tmp_path / "bundle", backend="auto", device="cpu", progress=lines.append)
    assert any(line.startswith("Passing over onnx") and "logits" in line for line in lines)
    assert set(backends_of(bundle).values()) == {"inductor"}


@pytest.mark.parametrize(
    ("folder", "dtype", "batch", "programs"),
    [
        (NANO, "float16", 1, {"local.table_step"}),
        (LOCAL, "bfloat16", 3, {"local.adapter", "local.table_step"}),
        (V15, "bfloat16", 2, {"local.table_step"}),
    ],
    ids=["nano", "local", "v1.5"],
)
def test_engines_build_for_every_program_that_tensorrt_takes(tmp_path, folder, dtype, batch, programs):
    """The builder needs no GPU, so the CPU stands in as the target."""
    plan, cpu = prepare(str(folder / "checkpoint"), Options(dtype, 256, "none")).plan, torch.device("cpu")
    tasks = tasks_of(plan, plan_build(plan, cpu, "tensorrt", [batch], []), cpu)
    tasks = [task for task in tasks if task.artifact.backend == "tensorrt"]
    common = {"backbone.prefill", "backbone.step", "local.step", "decision.head", "code.head"}
    assert {task.artifact.program for task in tasks} == common | programs
    obtain(tasks, tmp_path, lambda _: None)
    assert all((tmp_path / task.artifact.file).stat().st_size > 10_000 for task in tasks)


@pytest.mark.slow
def test_an_engines_step_reads_a_long_cache_only_as_far_as_its_span():
    plan = prepare(str(NANO / "checkpoint"), Options("float16", 1200, "none")).plan
    steps = [plan.programs[name].narrowed() for name in ("backbone.step", "local.step")]
    backbone, local = (to_onnx(program, 1, engine=True) for program in steps)
    assert "span" in [value.name for value in onnx.load_from_string(backbone).graph.input]
    assert "span" not in [value.name for value in onnx.load_from_string(local).graph.input]
    assert len(tensorrt.build_engine(backbone, steps[0], 1)) > 10_000
    cpu = torch.device("cpu")
    assert step_spans(plan, plan_build(plan, cpu, "tensorrt", [1], [])) == [256, 512, 1024, 1200]
    assert step_spans(plan, plan_build(plan, cpu, "inductor", [1], [])) == []


def test_auto_passes_over_a_back_end_that_does_not_compile(text_checkpoint, text_bundle, tmp_path, monkeypatch):
    def obtain_but_onnx(tasks, *rest):
        if any(task.artifact.backend == "onnx" for task in tasks):
            raise framekiln.Error("Compiling embed failed: TypeError.")
        return obtain(tasks, *rest)

    lines = []
    monkeypatch.setattr("framekiln.aot.build.obtain", obtain_but_onnx)
    bundle = framekiln.build(text_checkpoint, tmp_path / "bundle", backend="auto", device="cpu", progress=lines.append)
    assert "Passing over onnx. Compiling embed failed: TypeError." in lines
    assert set(backends_of(bundle).values()) == {"inductor"}


def test_a_vocabulary_too_large_to_sort_stays_with_inductor():
    with torch.device("meta"):
        plan = prepare("SmolLM2-135M-Instruct", Options("float16"), random_weights=True, outline=True).plan
    assert [name for name, program in plan.programs.items() if not tensorrt.takes(program)] == ["embed", "token.head"]


def test_an_operator_that_does_not_convert_is_named(cpu_nano):
    text = '<ir_version: 10, opset_import: ["" : 20]> g (float[3, 3] x) => (float y) { y = Det(x) }'
    with pytest.raises(framekiln.Error, match=r"operator Det.*--backend inductor"):
        tensorrt.build_engine(
            onnx.parser.parse_model(text).SerializeToString(), cpu_nano.manifest.plan.programs["embed"], 1
        )


def test_an_engine_of_another_release_or_with_no_library_is_refused(text_bundle, tmp_path, monkeypatch):
    bundle = edited_bundle(text_bundle, tmp_path / "b", lambda m: m["builds"][0]["backends"].update(tensorrt="10.1"))
    with pytest.raises(framekiln.Error, match=r"for tensorrt 10\.1, and this machine has RTX.*framekiln build"):
        framekiln.load(bundle)
    for module in engines._MODULES:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(framekiln.Error, match="`tensorrt-rtx` or `tensorrt` extra"):
        framekiln.load(bundle)


def test_a_route_that_is_unknown_or_not_installed_is_refused(monkeypatch):
    for route, message in (("torch", "onnx.*torch-tensorrt"), ("torch-tensorrt", "needs a GPU and torch-tensorrt-rtx")):
        monkeypatch.setenv(ROUTE, route)
        with pytest.raises(framekiln.Error, match=message):
            tensorrt.toolchain(torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["onnx", "torch-tensorrt"])
@pytest.mark.parametrize(
    ("folder", "dtype"), [(NANO, "float16"), (LOCAL, "bfloat16"), (V15, "bfloat16")], ids=["nano", "local", "v1.5"]
)
def test_engines_replay_in_the_graph_keep_their_cache_and_rebind(tmp_path, monkeypatch, folder, dtype, route):
    if route != "onnx" and not installed():
        pytest.skip("needs Torch-TensorRT")
    monkeypatch.setenv(ROUTE, route)
    options = {"backend": "tensorrt", "codec": "none", "context": 600, "dtype": dtype, "batch": 2}
    bundle = framekiln.build(folder / "checkpoint", tmp_path / "bundle", **options)
    (build,) = Bundle.open(bundle).manifest.builds
    assert build.toolchains["tensorrt"]["route"] == route
    assert backends_of(bundle)["code.head"] == "tensorrt"
    assert all(bool(item.cache) == engines.is_rtx() for item in build.artifacts if item.backend == "tensorrt")

    for module in ("onnx", "torch_tensorrt"):
        monkeypatch.setitem(sys.modules, module, None)
    checks = framekiln.verify(bundle)
    assert all(check.passed for check in checks)
    assert "graph (batch 2)" in [check.name for check in checks]
    assert len(framekiln.load(bundle).generate(TEXT, **SHORT).codes) == 9
    if folder == NANO:
        tuned = edited_checkpoint(
            NANO / "checkpoint-safetensors", tmp_path / "tuned", tensors=lambda t: t["transformer.ln_f.weight"].neg_()
        )
        assert all(check.passed for check in framekiln.verify(framekiln.rebind(bundle, tuned, bundle), against=tuned))


@pytest.mark.gpu
def test_auto_times_engines_beside_inductor(tmp_path):
    options = {"backend": "auto", "only": "frame", "dtype": "float16", "batch": 2}
    (build,) = Bundle.open(framekiln.build(NANO / "checkpoint", tmp_path / "bundle", **options)).manifest.builds
    assert all(set(times) == {"inductor", "tensorrt"} for times in build.timings.values())
    assert all(
        item.backend == min(build.timings[item.name], key=build.timings[item.name].get) for item in build.artifacts
    )
