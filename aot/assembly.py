"""A bundle put together in a draft folder, and checked before it takes its name."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from msgspec import structs
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .. import __version__
from ..artifacts.bundle import GOLDEN, WEIGHTS, Bundle, describe_file, write_manifest
from ..artifacts.errors import Error, VerificationError
from ..artifacts.manifest import FORMAT, Artifact, Build, Check, File, Manifest, Plan, Target
from ..recipes.families import Prepared
from ..runtime.execution.executor import Executor, Runner
from ..runtime.execution.loader import compiled_executor, load_programs
from ..runtime.execution.variants import Variants
from ..runtime.execution.weights import WeightReader
from ..runtime.families.chat import ChatPrompts
from ..runtime.text.tokenizer import open_tokenizer
from .backends.compiling import Progress
from .checks.golden import Golden, decoder_checks, make_inputs
from .checks.stepwise import check_quantisation
from .checks.verdicts import Verdict
from .eager import eager_executor, eager_model
from .verify import require_passed

_CASES = 4  # of the golden inputs
_ADVICE = "No bundle was written. If the dtype is float16, try bfloat16 or float32; otherwise please report this."


class Assembly:
    """`files` holds the records of those that have been hashed. `bundle` hashes the rest."""

    def __init__(self, root: Path, report: Progress) -> None:
        self.root = root
        self._report = report
        self.files: dict[str, File] = {}
        self._wrote_weights = False
        self._golden: Golden | None = None
        self._kept_codec = Golden({}, {})
        self._codec_checks: dict[Target, list[Check]] = {}

    def add_files(self, prepared: Prepared) -> None:
        for name, content in prepared.files.items():
            self._add(name, content)
        prompt = prepared.plan.prompt
        if prompt and prompt.tokenizer_file:  # refuse a bad one now, not after compiling
            tokenizer = open_tokenizer(prompt, self.root / prompt.tokenizer_file, prepared.plan.decoder.text_ids)
            if prompt.chat_template is not None:
                try:
                    ChatPrompts(prompt, tokenizer).rows("Hello")
                except Error as error:  # the model may still be of use without its template
                    self._report(f"warning: a trial prompt was refused. {error}")

    def add_weights(self, prepared: Prepared) -> None:
        """Empties `prepared.weights`: the check reads them back, and memory need not hold them twice."""
        try:
            save_file(prepared.weights, self.root / WEIGHTS)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        prepared.weights.clear()
        (self.root / WEIGHTS).chmod(self.root.stat().st_mode & 0o666)  # the library lets only its owner read it
        self._note(WEIGHTS)
        self._wrote_weights = True

    def add_weights_and_golden(self, prepared: Prepared, device: torch.device) -> None:
        """The eager model records its results from the weights in memory, while those are written."""
        weights = dict(prepared.weights)
        with ThreadPoolExecutor(1) as writer:
            written = writer.submit(self.add_weights, prepared)
            self._record(prepared.plan, device, lambda name: weights[name].to(device))
        written.result()

    def copy(self, bundle: Bundle, names: Iterable[str]) -> None:
        for name in names:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(bundle.file(name), self.root / name)
            self.files[name] = bundle.manifest.files[name]

    def keep_codec_of(self, bundle: Bundle) -> None:
        """The draft has the weights and programs of this bundle's codec, so its golden results and checks hold."""
        self._kept_codec = Golden.read(bundle).of_codec()
        self._codec_checks = {
            build.target: [check for check in build.verification if check.name.startswith(("codec ", "speaker "))]
            for build in bundle.manifest.builds
            if build.checked
        }

    def bundle(self, manifest: Manifest) -> Bundle:
        """The draft as it stands, with the programs of this manifest's builds."""
        for name in manifest.program_files - self.files.keys():
            self._note(name)
        draft = Bundle(self.root, structs.replace(manifest, files=dict(sorted(self.files.items()))))
        if self._wrote_weights:
            draft.vouch_for(WEIGHTS)
        return draft

    def try_out(
        self,
        bundle: Bundle,
        build: Build,
        device: torch.device,
        programs: Mapping[str, Runner],
        weight: Callable[[str], Tensor] | None = None,
        *,
        narrow: bool = False,
    ) -> tuple[Executor, list[Check]]:
        """Replay the golden results on a build. If the draft has none, the eager model records them first."""
        self._report(f"Checking the {' and '.join(build.backends)} programs against the eager ones, on {device}")
        compiled = compiled_executor(bundle, build, device, programs, weight, narrow=narrow, checking=True)
        plan = bundle.manifest.plan
        if self._golden is None and GOLDEN in self.files:
            self._golden = Golden.read(bundle)
        elif self._golden is None:
            self._record(plan, device, compiled.weight)
            compiled.unload(plan.encoder_routines)  # or a GPU would hold it beside the decoder's checks
        assert self._golden is not None
        kept = self._codec_checks.get(build.target, [])
        return compiled, self._golden.replay(compiled, with_codec=not kept) + kept

    def finish(
        self,
        manifest: Manifest,
        places: Mapping[int, torch.device | None],
        exact: Callable[[], Prepared] | None = None,
        recorded: Iterable[Check] = (),
    ) -> Manifest:
        """Check the builds that `places` gives a device for, and write the manifest. Those with None stay unchecked.

        `exact` reads a quantised model unquantised, and `recorded` is what an earlier such comparison found.
        """
        builds = list(manifest.builds)
        recorded = list(recorded)
        for index, device in places.items():
            if device is None:
                continue
            bundle = self.bundle(manifest)
            programs = load_programs(bundle, builds[index], device)
            compiled, checks = self.try_out(bundle, builds[index], device, programs)
            require_passed(checks, _ADVICE)
            if exact and not recorded:
                recorded = self._quantisation(compiled, exact)
            artifacts = [self._with_cache(artifact, programs[artifact.name]) for artifact in builds[index].artifacts]
            builds[index] = structs.replace(builds[index], artifacts=artifacts, verification=checks + recorded)
            del compiled, programs
        if GOLDEN not in self.files:
            recorded = self._record_on_cpu(self.bundle(manifest), exact)
        for index, device in places.items():
            if device is None:
                builds[index] = structs.replace(builds[index], verification=recorded)
        return self._write(structs.replace(manifest, builds=builds))

    def finish_as_before(self, manifest: Manifest, verdict: Verdict) -> None:
        if any(build.checked for build in verdict.builds):
            self._report("Checked before: the same programs and weights passed in an earlier build")
        else:
            self._report("Taking the golden results from an earlier build of the same weights")
        for name, content in verdict.files.items():
            self._add(name, content)
        self._write(structs.replace(manifest, builds=verdict.builds))

    def _record(self, plan: Plan, device: torch.device, weight: Callable[[str], Tensor]) -> Executor:
        """Returns the eager model. A CPU takes all the cases in one batch; a GPU saves the memory of those slots."""
        eager = eager_executor(plan, device, weight, variants=Variants([_CASES]) if device.type == "cpu" else None)
        kept = self._kept_codec
        inputs = decoder_checks(plan).decoder_inputs(plan) if kept.inputs else make_inputs(plan)
        self._golden = Golden(inputs | kept.inputs, Golden.record(eager, inputs).outputs | kept.outputs)
        self._add(GOLDEN, self._golden.to_bytes())
        return eager

    def _record_on_cpu(self, bundle: Bundle, exact: Callable[[], Prepared] | None) -> list[Check]:
        """The golden results of a draft whose programs cannot run here. Returns what int8 changes in them."""
        self._report("Recording the golden results with the eager model, on the CPU")
        cpu = torch.device("cpu")
        eager = self._record(bundle.manifest.plan, cpu, WeightReader(bundle, cpu))
        assert self._golden is not None
        outputs = self._golden.outputs
        faulty = [name for name, values in outputs.items() if name != "rounding" and not values.isfinite().all()]
        if faulty:
            raise VerificationError(f"The eager model's {faulty[0]} is not finite, so no check could pass. {_ADVICE}")
        return self._quantisation(eager, exact) if exact else []

    def _with_cache(self, artifact: Artifact, runner: Runner) -> Artifact:
        if not hasattr(runner, "cache") or (content := runner.cache()) is None:
            return artifact
        self._add(name := f"{artifact.file}.cache", content)
        return structs.replace(artifact, cache=name)

    def _write(self, manifest: Manifest) -> Manifest:
        """Programs that no build uses are dropped."""
        for name in {f"programs/{path.name}" for path in (self.root / "programs").iterdir()} - manifest.program_files:
            (self.root / name).unlink()
            self.files.pop(name, None)
        manifest = self.bundle(manifest).manifest
        write_manifest(self.root, manifest)
        return manifest

    def _quantisation(self, compiled: Executor, exact: Callable[[], Prepared]) -> list[Check]:
        self._report("Measuring what int8 changes")
        variants = compiled.variants
        eager = eager_model(exact(), compiled.device)
        golden = self._golden
        assert golden is not None
        decoder_outputs = decoder_checks(compiled.plan).decoder_outputs
        with compiled.active():
            found = decoder_outputs(compiled, golden.inputs, variants.batches[0], variants.sampling[0])
            return check_quantisation(found, decoder_outputs(eager, golden.inputs, 2, {}))

    def _add(self, name: str, content: bytes) -> None:
        (self.root / name).write_bytes(content)
        self._note(name)

    def _note(self, name: str) -> None:
        self.files[name] = describe_file(self.root / name)


def new_manifest(prepared: Prepared, builds: list[Build], *, random_weights: bool = False) -> Manifest:
    return Manifest(FORMAT, __version__, prepared.source, random_weights, prepared.plan, builds, {})
