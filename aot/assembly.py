"""A bundle put together in a draft folder, and checked before it takes its name."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch
from msgspec import structs
from safetensors import SafetensorError
from safetensors.torch import save_file

from .. import __version__
from ..artifacts.bundle import GOLDEN, WEIGHTS, Bundle, describe_file, write_manifest
from ..artifacts.manifest import FORMAT, Build, Check, File, Manifest
from ..recipes.families import Prepared
from ..runtime.executor import Executor
from ..runtime.loader import compiled_executor
from ..runtime.tokenizer import open_tokenizer
from .check_decoder import check_quantisation, decoder_outputs
from .compiling import Progress
from .eager import eager_executor, eager_model
from .golden import Golden, make_inputs
from .verdicts import Verdict, recall, remember, verdict_facts
from .verify import require_passed

_ADVICE = "No bundle was written. If the dtype is float16, try bfloat16 or float32; otherwise please report this."


class Assembly:
    """`files` holds the records of those that have been hashed. `finish` hashes the rest."""

    def __init__(self, root: Path, report: Progress) -> None:
        self.root, self._report = root, report
        self.files: dict[str, File] = {}

    def add_files(self, prepared: Prepared) -> None:
        for name, content in prepared.files.items():
            (self.root / name).write_bytes(content)
            self._note(name)
        prompt = prepared.plan.prompt
        if prompt and prompt.tokenizer_file:  # refuse a bad one now, not after compiling
            open_tokenizer(prompt, self.root / prompt.tokenizer_file, prepared.plan.decoder.columns[0])

    def add_weights(self, prepared: Prepared) -> None:
        """Empties `prepared.weights`: the check reads them back, and memory need not hold them twice."""
        try:
            save_file(prepared.weights, self.root / WEIGHTS)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        prepared.weights.clear()
        (self.root / WEIGHTS).chmod(self.root.stat().st_mode & 0o666)  # the library lets only its owner read it
        self._note(WEIGHTS)

    def copy(self, bundle: Bundle, names: Iterable[str]) -> None:
        for name in names:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(bundle.file(name), self.root / name)
            self.files[name] = bundle.manifest.files[name]

    def finish(
        self,
        manifest: Manifest,
        places: Mapping[int, torch.device],
        exact: Callable[[], Prepared] | None = None,
        recorded: Iterable[Check] = (),
    ) -> Manifest:
        """Check the builds that `places` gives a device for, and write the manifest.

        If the draft has no golden file, the eager model records one. `exact` reads a quantised model unquantised, and
        `recorded` is what an earlier such comparison found.
        """
        bundle = Bundle(self.root, self._listed(manifest))
        golden = Golden.read(bundle) if GOLDEN in self.files else None
        found, recorded = [build.verification for build in manifest.builds], list(recorded)
        for index, device in places.items():
            self._report(f"Checking the compiled programs against the eager ones, on {device}")
            compiled = compiled_executor(bundle, manifest.builds[index], device)
            golden = golden or self._record(compiled)
            checks = golden.replay(compiled)
            require_passed(checks, _ADVICE)
            if exact and not recorded:
                recorded = self._quantisation(compiled, golden, exact)
            found[index] = checks + recorded
            del compiled
        return self._write(manifest, found)

    def finish_new(
        self, manifest: Manifest, devices: Sequence[torch.device], exact: Callable[[], Prepared] | None
    ) -> None:
        """`finish` with a device for every build, unless the store has the verdict on these very files."""
        facts = verdict_facts(self._listed(manifest))
        if verdict := recall(facts):
            self._report("Checked before: the same programs and weights passed in an earlier build")
            (self.root / GOLDEN).write_bytes(verdict.golden)
            self._note(GOLDEN)
            self._write(manifest, verdict.checks)
        else:
            builds = self.finish(manifest, dict(enumerate(devices)), exact).builds
            remember(facts, Verdict((self.root / GOLDEN).read_bytes(), [build.verification for build in builds]))

    def _listed(self, manifest: Manifest) -> Manifest:
        for name in {artifact.file for build in manifest.builds for artifact in build.artifacts} - self.files.keys():
            self._note(name)
        return structs.replace(manifest, files=dict(sorted(self.files.items())))

    def _write(self, manifest: Manifest, checks: list[list[Check]]) -> Manifest:
        builds = [structs.replace(build, verification=own) for build, own in zip(manifest.builds, checks, strict=True)]
        manifest = structs.replace(self._listed(manifest), builds=builds)
        write_manifest(self.root, manifest)
        return manifest

    def _record(self, compiled: Executor) -> Golden:
        golden = Golden.record(
            eager_executor(compiled.plan, compiled.device, compiled.weight), make_inputs(compiled.plan)
        )
        golden.write(self.root)
        self._note(GOLDEN)
        return golden

    def _quantisation(self, compiled: Executor, golden: Golden, exact: Callable[[], Prepared]) -> list[Check]:
        self._report("Measuring what int8 changes")
        variants, eager = compiled.variants, eager_model(exact(), compiled.device)
        with compiled.active():
            found = decoder_outputs(compiled, golden.inputs, variants.batches[0], variants.sampling[0])
            return check_quantisation(found, decoder_outputs(eager, golden.inputs, 2, {}))

    def _note(self, name: str) -> None:
        self.files[name] = describe_file(self.root / name)


def new_manifest(prepared: Prepared, builds: list[Build], *, random_weights: bool = False) -> Manifest:
    return Manifest(FORMAT, __version__, prepared.source, random_weights, prepared.plan, builds, {})
