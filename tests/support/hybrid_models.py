"""The Qwen3.5 and EdgeRock fixtures, and models of them that need no compiling."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file

import framekiln
from framekiln.aot.assembly import Assembly, new_manifest
from framekiln.aot.eager import eager_executor
from framekiln.kernels.ops import DEFINITIONS
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.runtime.execution.variants import Variants
from support import FIXTURES


def read_json(path):
    return json.loads((FIXTURES / path).read_text(encoding="utf-8"))


class Family(NamedTuple):
    name: str
    cases: dict
    data: dict

    @property
    def checkpoint(self):
        return FIXTURES / self.name / "checkpoint"

    def workload(self):
        """The items of `generate_many`, and the settings that they share."""
        names = ("seed", "temperature", "top_k", "top_p", "presence_penalty")
        items = [
            {"prompt": self.data[case["input"]], "attempt_id": case["attempt_id"], "max_tokens": case["cap"]}
            for case in self.cases["workload"]
        ]
        return items, {name: self.cases["workload_settings"][name] for name in names} | {"rng": "counter_cdf_v2"}

    def expected(self, case):
        return self.data[case["expected"]].tolist(), {"eos": "stop", "length": "length"}[case["finish"]]


QWEN, EDGEROCK = (
    Family(name, read_json(f"{name}/cases.json"), load_file(FIXTURES / name / "cases.safetensors"))
    for name in ("qwen3.5", "edgerock")
)


def outcome(output):
    return output.tokens.tolist(), output.finish_reason


def eager(checkpoint, folder, batches=(2,), slots=None, prefill_chunk=None, ops=DEFINITIONS, **options):
    """A model on the eager programs. `folder` takes its tokenizer."""
    prepared, assembly = prepare(str(checkpoint), Options(**options)), Assembly(folder, print)
    assembly.add_files(prepared)
    executor = eager_executor(prepared.plan, torch.device("cpu"), prepared.weights.get, ops, Variants(batches))
    bundle = assembly.bundle(new_manifest(prepared, []))
    return framekiln.Model(bundle, executor, slots=slots, prefill_chunk=prefill_chunk)
