"""`--target`: building for a GPU that is not here. One test compiles; for the others a program is a placeholder."""

import json
import zipfile

import pytest
import torch
from support import CODEC, NANO, edited_bundle, edited_checkpoint, keys_of

import framekiln
from framekiln.aot.backends import absent_gpu
from framekiln.aot.kiln_file import read_kiln_file
from framekiln.aot.order import Order
from framekiln.aot.targets.names import parse_target
from framekiln.artifacts.bundle import Bundle

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a torch that was built for CUDA")


@pytest.fixture
def placeholders(tmp_path, monkeypatch):
    """Compiling writes a few bytes, into a store that no other test sees."""

    def compile_all(jobs, most):
        for path, job in jobs.items():
            path.write_text(f"{job.program.kind} for {job.target}")
            yield path

    monkeypatch.setenv("FRAMEKILN_CACHE", str(tmp_path / "store"))
    monkeypatch.setattr("framekiln.aot.backends.compiling.compile_all", compile_all)


@pytest.fixture
def no_download(monkeypatch):
    monkeypatch.setattr("framekiln.aot.build.prepare", lambda *_, **__: pytest.fail("The download began."))


def builds_of(bundle):
    return {build.target.gpu_arch: build for build in Bundle.open(bundle).manifest.builds}


def test_torch_still_has_the_internals_that_a_target_needs():
    assert not absent_gpu.moved_internals(), f"torch {torch.__version__} moved these. Mend aot/backends/absent_gpu.py."


def test_an_internal_that_has_moved_is_named(monkeypatch):
    monkeypatch.delattr("torch._inductor.runtime.triton_heuristics.CachingAutotuner.save_gpu_kernel")
    with pytest.raises(framekiln.Error, match=r"lacks .*CachingAutotuner\.save_gpu_kernel"):
        absent_gpu.absent_gpu(None).__enter__()


@pytest.mark.parametrize(
    ("architecture", "names"),
    [
        ("sm_75", ["t4", "Tesla T4", "NVIDIA GeForce RTX 2080 Ti", "7.5"]),
        ("sm_80", ["NVIDIA A100-SXM4-80GB", "A100 80GB PCIe", "SM80"]),
        ("sm_86", ["A10G", "rtx3090", "3080ti", "RTX A6000", "A6000"]),
        ("sm_89", [" L4 ", "l40s", "rtx-4090", "RTX 4070 Ti SUPER", "NVIDIA RTX 6000 Ada Generation", "sm_89"]),
        ("sm_90", ["NVIDIA H100 80GB HBM3", "H100 NVL", "h200"]),
        ("sm_100", ["B200", "10.0"]),
        ("sm_120", ["RTX 5090 Laptop GPU", "NVIDIA RTX PRO 6000 Blackwell Server Edition"]),
    ],
)
def test_cards_are_known_by_their_common_names(architecture, names):
    assert {parse_target(name) for name in names} == {architecture}


@pytest.mark.parametrize("dry", [[], ["--dry-run"]], ids=["build", "dry run"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target sm_70", "Unknown target 'sm_70'. Choose from: sm_100, sm_120, sm_75"),
        ("--target l4,V100", "Unknown target 'V100'"),
        ("--target t4 --dtype bfloat16", "sm_75 has no bfloat16. Build with --dtype float16."),
        ("--target h100 --target t4 --codec-dtype bfloat16", "--codec-dtype float16"),
        ("--target t4 --state-dtype bfloat16", "--state-dtype float16"),
        ("--target l4 --backend tensorrt", "inductor back end only"),
        ("--target l4 --backend auto", "inductor back end only"),
    ],
)
def test_what_is_refused_before_any_download(run, tmp_path, no_download, options, message, dry):
    (line,) = run("build", "acme/nano", "-o", tmp_path / "b", *options.split(), *dry, status=2).err.splitlines()
    assert message in line


def test_a_torch_without_cuda_is_refused(tmp_path, no_download, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(framekiln.Error, match="a torch that was built for CUDA"):
        framekiln.build("acme/nano", tmp_path / "b", target="l4")


def test_the_default_dtype_is_one_that_every_target_has(tmp_path):
    for target, dtype in (("l4", "bfloat16"), (["h100", "t4"], "float16")):
        assert Order.check("acme/nano", tmp_path, target=target).options.dtype == dtype


def test_a_kiln_file_takes_targets(tmp_path):
    file = tmp_path / "kiln.toml"
    text = '[defaults]\ndevice = ["cuda", "cpu"]\ntarget = ["L4", "rtx 4090", "sm_90"]\n'
    text += '[[bundle]]\nmodel = "acme/nano"\noutput = "a"\n'
    file.write_text(f'{text}[[bundle]]\nmodel = "acme/nano"\noutput = "b"\ntarget = "none"\ndevice = "cpu"\n')
    places = [list(map(str, order.places())) for order in read_kiln_file(file)]
    assert places == [["cpu", "sm_89", "sm_90"], ["cpu"]]
    file.write_text(f'{text}target = "sm_98"\n')
    with pytest.raises(framekiln.Error, match="line 7: Unknown target 'sm_98'"):
        read_kiln_file(file)


def test_a_dry_run_lists_each_target_and_the_memory(run, tmp_path):
    printed = run(
        *("build", "Qwen3-1.7B", "--random-weights", "-o", tmp_path / "b", "--target", "l4,h100"),
        *("--batch", "8", "--context", "2048", "--dry-run", "--json"),
    )
    planned = json.loads(printed.out)
    assert [item["device"] for item in planned] == ["sm_89"] * 4 + ["sm_90"] * 4
    assert len({item["key"] for item in planned}) == 8
    # 1.72e9 parameters of 2 bytes; and keys and values of 28 layers, 8 heads and 128 elements, for 2048 rows.
    assert "5.32 GB with 8 slots, as 3.44 GB of weights and 234.9 MB a slot" in printed.err
    assert not list(tmp_path.iterdir())


def test_the_encoders_state_is_counted_once(run, tmp_path):
    printed = run(
        *("build", "MOSS-TTS-Local-Transformer-v1.5", "--random-weights", "-o", tmp_path / "b", "--target", "h100"),
        *("--batch", "128", "--context", "1024", "--dry-run"),
    )
    # 151.1 MB of KV caches, and 127.5 MB of rings for each half of the codec.
    assert "48.59 GB with 128 slots, as 12.80 GB of weights and 278.6 MB a slot" in printed.err


def test_a_bundle_for_two_targets_is_unchecked_and_untuned(run, tmp_path, placeholders):
    command = ("build", NANO / "checkpoint", "--codec", CODEC / "checkpoint", "--context", 256, "--target", "t4,h100")
    first = json.loads(run(*command, "-o", tmp_path / "a", "--json").out)
    builds = builds_of(tmp_path / "a")
    keys = [artifact.key for build in builds.values() for artifact in build.artifacts]
    assert [(build["target"], build["checked"]) for build in first["builds"]] == [("sm_75", False), ("sm_90", False)]
    assert [program["key"] for build in first["builds"] for program in build["programs"]] == keys
    assert (first["compiled"], first["store_hits"]) == (len(set(keys)), 0)
    assert {build.toolchains["inductor"]["tuning"] for build in builds.values()} == {"untuned"}
    assert builds["sm_90"].overlapping and not builds["sm_75"].overlapping
    assert "golden.safetensors" in framekiln.inspect(tmp_path / "a")["files"]

    again = run(*command, "-o", tmp_path / "b")
    assert "Compiling 0 programs" in again.err
    assert "sm_75, sm_90 are unchecked" in again.out
    assert "verified" not in again.out


def test_targets_are_added_to_a_bundle(text_checkpoint, tmp_path, placeholders):
    bundle = framekiln.build(text_checkpoint, tmp_path / "b", target="l4", quantize="int8")
    before = framekiln.inspect(bundle)
    framekiln.build(bundle, bundle, target="h100", batch=4)
    builds = builds_of(bundle)
    assert {name: build.batches for name, build in builds.items()} == {"sm_89": (1,), "sm_90": (1, 4)}
    assert before["files"].items() < framekiln.inspect(bundle)["files"].items()
    for build in builds.values():
        assert [check.name for check in build.verification] == ["int8 logits", "int8 distributions"]
        assert not build.checked
    with pytest.raises(framekiln.Error, match="no bfloat16, in which this bundle was built"):
        framekiln.build(bundle, bundle, target="t4")


def test_tuned_programs_give_way_only_with_a_warning(text_checkpoint, tmp_path, placeholders):
    def as_if_built_there(manifest):
        (build,) = manifest["builds"]
        del build["toolchains"]["inductor"]["tuning"]
        build["verification"] = [{"name": "logits", "measure": "relative error", "error": 0.0, "bound": 0.1}]

    untuned = framekiln.build(text_checkpoint, tmp_path / "a", target="h100")
    bundle = edited_bundle(untuned, tmp_path / "b", as_if_built_there)
    lines = []
    assert builds_of(framekiln.build(bundle, bundle, target="h100"))["sm_90"].checked
    framekiln.build(bundle, bundle, target="h100", batch=2, progress=lines.append)
    assert not builds_of(bundle)["sm_90"].checked
    assert any(line.startswith("warning: the programs that were tuned") for line in lines)


def test_golden_results_that_overflow_leave_no_bundle(text_checkpoint, tmp_path, placeholders):
    def enlarge(tensors):
        for name in ("model.layers.0.mlp.gate_proj.weight", "model.layers.0.mlp.up_proj.weight"):
            tensors[name] *= 1e4

    model = edited_checkpoint(text_checkpoint, tmp_path / "model", tensors=enlarge)
    with pytest.raises(framekiln.Error, match="not finite"):
        framekiln.build(model, tmp_path / "b", target="t4")
    assert not (tmp_path / "b").exists()


def test_forced_tiles_are_part_of_the_key(text_checkpoint, tmp_path, placeholders, monkeypatch):
    usual = keys_of(framekiln.build(text_checkpoint, tmp_path / "a", target="h100"))
    monkeypatch.setenv("FRAMEKILN_TILES", "sm_89")
    forced = keys_of(framekiln.build(text_checkpoint, tmp_path / "b", target="h100"))
    assert not set(usual.values()) & set(forced.values())


@pytest.mark.compiles
def test_a_bundle_compiles_with_no_gpu(text_checkpoint, tmp_path):
    bundle = framekiln.build(text_checkpoint, tmp_path / "bundle", target="sm_89", context=64)
    (build,) = builds_of(bundle).values()
    for artifact in build.artifacts:
        with zipfile.ZipFile(bundle / artifact.file) as package:
            files = {name: package.read(name) for name in package.namelist()}
        kernels = [content for name, content in files.items() if name.endswith(".cubin")]
        (library,) = [content for name, content in files.items() if name.endswith(".so")]
        assert kernels
        assert all(b"sm_89" in kernel for kernel in kernels)
        assert b"libcuda.so.1" in library


@pytest.mark.gpu
def test_a_bundle_built_without_the_gpu_passes_on_it(tmp_path, nano_options):
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    options = nano_options | {"dtype": None}
    bundle = framekiln.build(NANO / "checkpoint", tmp_path / "bundle", target=target, **options)
    assert len(framekiln.load(bundle).generate("Hello.", seed=0, min_frames=3, max_frames=3).codes) == 3
    assert all(check.passed for check in framekiln.verify(bundle, record=True))
    assert builds_of(bundle)[target].checked
