"""`diff` and the pytest plugin as a gate: figures, causes, lost capacity, summaries and the manual's pipeline."""

import json
import re
import shlex
import shutil
import sys

import pytest
import torch
from markdown_it import MarkdownIt
from msgspec import structs
from support import CODEC, DOCS, NANO, documented, edit_tensors, edited_bundle, edited_checkpoint
from support.adapters import write_lora
from support.speech import BUNDLE

import framekiln
from framekiln.aot.assembly import Assembly, new_manifest
from framekiln.aot.checks.golden import Golden, make_inputs
from framekiln.aot.comparison import markdown
from framekiln.aot.comparison.capacity import losses
from framekiln.aot.eager import eager_executor
from framekiln.aot.evaluation.words import Normaliser
from framekiln.aot.matching import compare_stored
from framekiln.artifacts.bundle import GOLDEN, WEIGHTS, Bundle, describe_file, write_manifest
from framekiln.artifacts.manifest import Artifact, Build, Target
from framekiln.artifacts.target import ANY_CPU
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.runtime.execution.weights import WeightReader

CPU = Target("cpu", "Linux", "riscv64", "2.11.0", ("avx2",))
L4 = Target("cuda", "Linux", "x86_64", "2.11.0", (), "sm_89", "13.0", "13.0")
GREEDY = {"temperature": 0.0}
ODD_NAMES = [
    "a|b",
    r"a\|b",
    "`x` ``y",
    "<img src=x onerror=y>",
    "[link](https://example.org)",
    "@someone #12 GH-3 :tada: www.example.org",
    "**bold** _under_ ~~gone~~ $x$ &amp;",
    "line\n# heading\n```",
    "</details>",
    "名前 ü",
]


def add_noise(share, pattern=r"backbone\.\d"):
    def edit(weights):
        generator = torch.Generator().manual_seed(0)
        for name, weight in sorted(weights.items()):
            if weight.dim() == 2 and re.match(pattern, name):
                weight += share * weight.std() * torch.randn(weight.shape, generator=generator)

    return edit


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Bundles of the Nano fixture for another machine. Nothing is compiled: `diff` goes by their golden results."""
    root = tmp_path_factory.mktemp("recorded")

    def make(name, noise=0.0, config=None, **options):
        folder = root / name
        if folder.exists():
            return folder
        model = edited_checkpoint(NANO / "checkpoint-safetensors", root / f"{name}.model", config)
        if noise:
            edit_tensors(next(model.glob("*.safetensors")), add_noise(noise, r"transformer\.h\."))
        prepared = prepare(str(model), Options(codec="none", **{"context": 32} | options))
        plan = prepared.plan
        golden = Golden.record(eager_executor(plan, torch.device("cpu"), prepared.weights.get), make_inputs(plan))
        folder.mkdir()
        assembly = Assembly(folder, print)
        assembly.add_files(prepared)
        assembly.add_weights(prepared)
        (folder / GOLDEN).write_bytes(golden.to_bytes())
        (folder / "program").touch()
        assembly.files[GOLDEN] = describe_file(folder / GOLDEN)
        artifacts = [Artifact(program, batch, "any", "", "program") for program, batch, _ in plan.forms([1], [{}])]
        build = Build(CPU, (1,), [{}], {"any": ""}, {"any": {}}, artifacts)
        write_manifest(folder, assembly.bundle(new_manifest(prepared, [build])).manifest)
        return folder

    return make


@pytest.fixture(scope="module")
def text_tuned(text_bundle, text_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    model = edited_checkpoint(
        text_checkpoint, folder / "model", tensors=add_noise(0.01, r"model\.layers\.1\.mlp\.down")
    )
    return framekiln.rebind(text_bundle, model, folder / "bundle")


def with_weights(bundle, target, edit):
    return edited_bundle(bundle, target, files=lambda folder: edit_tensors(folder / WEIGHTS, edit))


@pytest.mark.parametrize(
    ("name", "change", "kind"),
    [
        ("int8", {"quantize": "int8"}, "int8"),
        ("half", {"dtype": "bfloat16"}, "precision"),
        ("half-int8", {"dtype": "float16", "quantize": "int8"}, "int8"),
        ("mild", {"noise": 0.02}, "fine-tune"),
        ("mild-int8", {"noise": 0.02, "quantize": "int8"}, "fine-tune"),
        ("ruined", {"noise": 1.0}, "unrelated"),
        ("eps", {"config": lambda config: config["gpt2_config"].update(layer_norm_epsilon=0.01)}, "configuration"),
    ],
)
def test_each_change_has_its_cause(recorded, name, change, kind):
    pair = (recorded("base"), recorded(name, **change))
    found = framekiln.diff(*pair, tolerance=1e-4)
    assert (found.cause.kind, found.failures) == (kind, ["logits differ"])
    assert re.fullmatch(r"relative error [\d.]+, bound 0\.0001", found.details["logits differ"])
    assert framekiln.diff(*reversed(pair)).cause.kind == kind
    suggested = re.search(r"--tolerance ([\d.]+) ", found.cause.advice)
    assert bool(suggested) == (kind not in ("unrelated", "configuration"))
    if suggested:
        assert framekiln.diff(*pair, tolerance=float(suggested[1])).passed
        assert not framekiln.diff(*pair, tolerance=float(suggested[1]) / 3).passed


def test_the_figures_are_those_of_the_recorded_logits(recorded):
    pair = (recorded("base"), recorded("mild", noise=0.02))
    outputs = [Golden.read(Bundle.open(bundle)).outputs for bundle in pair]
    old, new = (torch.cat([side[name] for name in sorted(side)], dim=2) for side in outputs)
    errors = (new - old).norm(dim=2) / old.norm(dim=2)
    figures = {check.name: check.error for check in framekiln.diff(*pair).numerics}
    assert figures["logits"] == pytest.approx(errors.max().item(), rel=1e-4)
    assert figures["mean logits"] == pytest.approx(errors.mean().item(), rel=1e-4)
    assert framekiln.diff(pair[0], pair[0]).cause is None


def test_a_fine_tune_is_named_with_its_tensor(run, text_bundle, text_tuned):
    refusal = run("diff", text_bundle, text_tuned, "--seconds", 0, status=1).err
    assert re.search(r"logits differ: relative error [\d.]+, bound 0\.0001", refusal)
    change = re.search(r"A fine-tune.* 1 of \d+ tensors changed, most of all backbone\.1\.down by ([\d.]+)%", refusal)
    assert float(change[1]) == pytest.approx(1, rel=0.05)
    assert "Cause: A fine-tune" in run("diff", text_bundle, text_tuned, "--seconds", 0, "--tolerance", 0.1).out


@pytest.mark.parametrize("factor", [-1, torch.nan])
def test_no_tolerance_passes_a_broken_build(run, text_bundle, tmp_path, factor):
    broken = with_weights(text_bundle, tmp_path / "b", lambda weights: weights["backbone.0.out"].mul_(factor))
    found = json.loads(run("diff", text_bundle, broken, "--seconds", 0, "--tolerance", 100, "--json", status=1).out)
    assert (found["cause"]["kind"], found["cause"]["command"]) == ("broken", f"framekiln verify {broken}")
    assert "bound 0.0001" in found["details"][f"{broken} fails its check logits (batch 1)"]
    old = edited_bundle(text_bundle, tmp_path / "old", lambda m: m["builds"][0]["target"].update(torch="2.0.0"))
    assert framekiln.diff(old, broken).cause.kind == "broken"


def test_the_codec_has_a_tolerance_of_its_own(cpu_bundle, tmp_path):
    """The codec is changed in A, so that B still passes its own checks."""
    old = with_weights(cpu_bundle, tmp_path / "a", lambda weights: weights["codec.decoder.1.0.norm1"].mul_(1.01))
    assert framekiln.diff(old, cpu_bundle, seconds=0, tolerance=1).failures == ["codec audio differ"]
    assert framekiln.diff(old, cpu_bundle, seconds=0, codec_tolerance=0.1).passed


def serving(target=CPU, batches=(1, 4), sampling=(GREEDY, {})):
    return Build(target, batches, list(sampling), {}, {}, [])


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ([serving()], [serving(batches=(1, 2, 4, 8)), serving(L4)], []),
        ([serving()], [serving(batches=(1,))], [("bucket", "batch 4 on cpu")]),
        ([serving()], [serving(batches=(4,))], [("bucket", "batch 1 on cpu")]),
        ([serving()], [serving(batches=(1, 8))], []),
        ([serving()], [serving(batches=(1, 64))], [("bucket", "batch 4 on cpu")]),
        ([serving(), serving(L4)], [serving(), serving(L4, (1,))], [("bucket", "batch 4 on sm_89")]),
        ([serving()], [serving(sampling=[GREEDY])], [("variant", "any sampling on cpu")]),
        ([serving()], [serving(sampling=[{}])], [("variant", "temperature=0 on cpu")]),
        ([serving(sampling=[GREEDY])], [serving(sampling=[{}])], []),
        ([serving(), serving(L4)], [serving()], [("target", "sm_89")]),
        ([serving(L4)], [serving(structs.replace(L4, gpu_arch="sm_90"))], [("target", "sm_89")]),
        ([serving()], [serving(structs.replace(CPU, cpu_features=("avx2", "amx")))], [("target", "without amx")]),
        ([serving()], [serving(structs.replace(CPU, cpu_features=()))], []),
        ([serving()], [serving(ANY_CPU)], []),
        ([serving(ANY_CPU)], [serving()], [("target", "any CPU")]),
        ([serving()], [serving(structs.replace(CPU, torch="2.14.1"))], []),
        ([serving(), serving(structs.replace(CPU, torch="2.14.1"))], [serving()], [("target", "torch 2.14.1")]),
    ],
)
def test_lost_buckets_variants_and_targets(recorded, old, new, lost):
    manifest = Bundle.open(recorded("base")).manifest
    found = losses(structs.replace(manifest, builds=old), structs.replace(manifest, builds=new))
    assert [loss.kind for loss in found] == [kind for kind, _ in lost]
    assert all(words in loss.what for loss, (_, words) in zip(found, lost, strict=True))


def test_lost_context_and_speakers(recorded):
    def having(**fields):
        manifest = Bundle.open(recorded("base")).manifest
        decoder = structs.replace(manifest.plan.decoder, **fields)
        return structs.replace(manifest, plan=structs.replace(manifest.plan, decoder=decoder))

    large = having(context=64, speakers=("ada", "ben"))
    small = having(context=32, speakers=("ben",))
    assert [(loss.kind, loss.what) for loss in losses(large, small)] == [
        ("context", "64 rows became 32"),
        ("speaker", "ada"),
    ]
    assert losses(small, large) == []


def test_a_loss_is_a_regression_unless_it_is_allowed(run, text_bundle, tmp_path):
    def add_gpu(manifest):
        (build,) = manifest["builds"]
        manifest["builds"].append(build | {"target": structs.asdict(L4)})

    words = ("diff", edited_bundle(text_bundle, tmp_path / "a", add_gpu), text_bundle, "--seconds", 0)
    assert "lost capacity (target): sm_89" in run(*words, "--allow-loss", "bucket", status=1).err
    assert "(target) is allowed: sm_89" in run(*words, "--allow-loss", "Bucket, target").out
    assert "Did you mean 'target'" in run(*words, "--allow-loss", "targets", status=2).err


def rendered(document):
    """The kinds of element in a page, its prose, and what it sets as code."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(document)
    tokens = [token for block in blocks for token in (block, *(block.children or ()))]
    prose = " ".join(token.content for token in tokens if token.type in ("text", "html_block"))
    quoted = [token.content for token in tokens if token.type in ("code_inline", "fence")]
    return [token.type for token in tokens if token.type not in ("text", "code_inline")], prose, quoted


@pytest.mark.parametrize("name", ODD_NAMES)
def test_users_text_stays_text(name):
    def page(value):
        cells = markdown.table(("One", "Two"), [(value, "end")])
        return f"Note: {markdown.text(value)} {markdown.code(value)}\n\n{cells}\n\n{markdown.folded('All', [value])}\n"

    elements, prose, quoted = rendered(page(name))
    assert elements == rendered(page("plain"))[0]
    assert not set(re.sub("</?(details|summary)>", "", prose).replace("Note:", "")) & set("@#:.<[*_~$&|`")
    assert name.replace("\n", r"\n") in quoted


def test_a_summary_for_a_pull_request(run, text_bundle, text_tuned, tmp_path):
    odd = shutil.copytree(text_tuned, tmp_path / "@team <b>|`x`")
    page = tmp_path / "new" / "summary.md"
    run("diff", text_bundle, odd, "--seconds", 0, "--markdown", page, status=1)
    elements, prose, quoted = rendered(page.read_text(encoding="utf-8"))
    assert all(words in prose for words in ("diff: regression", "logits differ", "bound 0.0001", "A fine-tune"))
    assert {str(odd), framekiln.inspect(odd)["digest"]} <= set(quoted)
    assert ("html_inline" in elements, "@team" in prose) == (False, False)
    printed = run("diff", text_bundle, odd, "--seconds", 0, "--tolerance", 0.1, "--markdown", "-").out
    assert printed.startswith("### framekiln diff: passed")
    run("diff", text_bundle, "absent", "--markdown", page, status=2)
    assert "not compared" in page.read_text(encoding="utf-8")
    assert "not a regular file" in run("diff", "absent", "absent", "--markdown", tmp_path, status=2).err


def test_the_plugin_shows_figures_and_takes_tolerances(pytester, text_bundle, text_tuned):
    options = (f"--framekiln-bundle={text_tuned}", f"--framekiln-baseline={text_bundle}", "--framekiln-markdown=s.md")
    result = pytester.runpytest_inprocess(*options, "-k", "baseline")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["logits differ", "    relative error *, bound 0.0001", "Cause: A fine-tune*"])
    assert all(words in (pytester.path / "s.md").read_text() for words in ("tests: failed", "diff: regression"))
    result = pytester.runpytest_inprocess(*options, "--framekiln-tolerance=0.1")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["logits: relative error *, bound 0.1", "Cause: A fine-tune*"])
    assert "tests: passed" in (pytester.path / "s.md").read_text()
    result = pytester.runpytest_inprocess(options[0], "--framekiln-allow-loss=bucket")
    result.stderr.fnmatch_lines(["*needs --framekiln-baseline*"])


def test_the_plugin_and_diff_expect_digests(run, pytester, text_bundle, text_tuned, monkeypatch):
    old, new = (framekiln.inspect(bundle)["digest"] for bundle in (text_bundle, text_tuned))
    pytester.makepyfile("def test_model(framekiln_model): pass\ndef test_path(framekiln_bundle): pass")
    options = (f"--framekiln-bundle={text_tuned}", f"--framekiln-baseline={text_bundle}", "--framekiln-tolerance=1")
    right = (f"--framekiln-expect={new}", f"--framekiln-expect-baseline={old}")
    pytester.runpytest_inprocess(*options, *right).assert_outcomes(passed=5)
    monkeypatch.setattr("framekiln.runtime.execution.loader.load_programs", lambda *_: pytest.exit("Code was loaded."))
    pytester.runpytest_inprocess(*options, f"--framekiln-expect={old}").assert_outcomes(failed=3, errors=2)
    result = pytester.runpytest_inprocess(*options, f"--framekiln-expect-baseline={new}", "-k", "baseline")
    result.assert_outcomes(failed=1)
    pytester.runpytest_inprocess(*options, "--framekiln-expect=").stderr.fnmatch_lines(["*digest is empty*"])
    pytester.runpytest_inprocess(*options, right[0], right[0]).stderr.fnmatch_lines(["*once for each*"])
    for option, wrong, bundle in (("--expect", old, text_tuned), ("--expect-baseline", new, text_bundle)):
        assert f"{bundle} is not the expected" in run("diff", text_bundle, text_tuned, option, wrong, status=2).err


class StandIn:
    """For Whisper. It hears what was meant."""

    name = "stand-in"
    language = "en"
    normaliser = Normaliser("en")

    def transcribe(self, audio, text):
        return text


def test_the_manuals_pipeline(run, pytester, cpu_bundle, monkeypatch):
    """On the Nano fixture, whose programs are in the store. It speaks noise, so a stand-in takes Whisper's place."""
    project = pytester.path
    (project / "kiln.toml").write_text(documented("release.md", "toml"))
    (project / "sentences.txt").write_text("Warm bread.\n")
    shutil.copytree(cpu_bundle, project / "released")
    shutil.copytree(CODEC / "checkpoint", project / "checkpoints" / "codec")
    tune = add_noise(0.01, r"transformer\.h\.")
    edited_checkpoint(NANO / "checkpoint-safetensors", project / "checkpoints" / "tuned", tensors=tune)
    monkeypatch.setattr("framekiln.aot.evaluation.evaluate.open_whisper", lambda *_: StandIn())
    blocks = re.findall(r"```sh\n(.*?)```", (DOCS / "release.md").read_text(encoding="utf-8"), re.DOTALL)
    printed = {}
    for line in "".join(blocks).splitlines():
        if "$DIGEST" in line:
            line = line.replace("$DIGEST", re.search(r"Digest +(\w+)", printed["inspect"].out)[1])
        program, *words = shlex.split(line)
        if program == "pytest":
            pytester.runpytest_inprocess(*words).assert_outcomes(passed=3)
        else:
            printed[words[0]] = run(*words)
    assert list(printed) == ["build", "verify", "eval", "diff", "inspect", "speak"]
    assert "Compiling 0 programs" in printed["build"].err
    assert "run: framekiln eval out/candidate --baseline released" in printed["diff"].out
    assert all((project / "out" / name).stat().st_size for name in ("summary.md", "eval/index.html", "hello.wav"))


SPEAKERS_RECIPE = """
import torch
from framekiln.recipes.conditioning import with_conditioning
from framekiln.recipes.models import moss_nano

class Speakers(torch.nn.Embedding):
    def forward(self, speaker):
        return super().forward(speaker)

def recipe(checkpoint, draft):
    table = torch.randn((4, 64), generator=torch.Generator().manual_seed(0))[{rows}]
    plan = moss_nano.recipe(checkpoint, draft)
    return with_conditioning(draft, plan, Speakers.from_pretrained(table), speakers=list("{names}"))
"""


def test_speakers_are_compared_by_name(recorded, tmp_path, monkeypatch):
    def with_speakers(names, rows):
        (tmp_path / f"{names}.py").write_text(SPEAKERS_RECIPE.format(names=names, rows=rows))
        return recorded(names, recipe=str(tmp_path / f"{names}.py"))

    def executor(bundle, build, place, checking):
        return eager_executor(bundle.manifest.plan, place, WeightReader(bundle, place))

    monkeypatch.setattr("sys.path", sys.path.copy())
    before = with_speakers("abc", [0, 1, 2])
    mislabelled = with_speakers("bca", [0, 1, 2])
    grown = with_speakers("dabc", [3, 0, 1, 2])
    assert framekiln.diff(before, mislabelled).failures == ["the outputs cannot be compared"]
    theirs = prepare(str(NANO / "checkpoint-safetensors"), Options(codec="none", recipe=str(tmp_path / "bca.py")))
    assert [check.passed for check in compare_stored(Bundle.open(before), theirs)] == [True, False]

    monkeypatch.setattr("framekiln.aot.diff.choose_build", lambda bundle, device: (None, torch.device("cpu")))
    monkeypatch.setattr("framekiln.aot.diff.compiled_executor", executor)
    assert framekiln.diff(before, mislabelled, seconds=0).failures == ["logits differ"]
    found = framekiln.diff(before, grown, seconds=0)
    assert found.passed
    assert "speakers a, b, c -> d, a, b, c" in found.facts


def test_the_plugin_verifies_against_a_checkpoint_with_its_adapter(pytester, tmp_path):
    model = NANO / "checkpoint-safetensors"
    adapter = write_lora(tmp_path / "lora", {"transformer.h.0.attn.c_attn": (192, 64)})
    bundle = framekiln.rebind(BUNDLE, model, tmp_path / "tuned", adapter=adapter)
    options = (f"--framekiln-bundle={bundle}", f"--framekiln-adapter={adapter}", "-k", "against")
    pytester.runpytest_inprocess(*options, f"--framekiln-against={model}").assert_outcomes(passed=1)
    pytester.runpytest_inprocess(*options).stderr.fnmatch_lines(["*--framekiln-adapter needs --framekiln-against*"])
