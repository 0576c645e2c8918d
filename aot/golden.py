"""Golden inputs and outputs: recorded from the eager model, kept in the bundle, and replayed on compiled programs."""

from dataclasses import dataclass
from itertools import product
from types import ModuleType

from safetensors import SafetensorError
from safetensors.torch import load, save

from ..artifacts.bundle import CURE, GOLDEN, Bundle
from ..artifacts.errors import Error
from ..artifacts.manifest import Check, Plan
from ..runtime.executor import Executor
from . import check_codec, check_decoder, check_masked
from .measures import Tensors, thinned


def checkers(plan: Plan) -> tuple[ModuleType, ModuleType]:
    """What runs this kind of decoder on fixed cases, and what its codec."""
    return (check_masked, check_masked) if plan.decoder.masked else (check_decoder, check_codec)


def make_inputs(plan: Plan) -> Tensors:
    of_decoder, of_codec = checkers(plan)
    return of_decoder.decoder_inputs(plan) | (of_codec.codec_inputs(plan, plan.codec) if plan.codec else {})


@dataclass(frozen=True)
class Golden:
    inputs: Tensors
    outputs: Tensors

    @classmethod
    def record(cls, executor: Executor, inputs: Tensors) -> "Golden":
        variants, codec = executor.variants, executor.plan.codec
        of_decoder, of_codec = checkers(executor.plan)
        with executor.active():
            outputs = of_decoder.decoder_outputs(executor, inputs, variants.batches[0], variants.sampling[-1])
            if codec and "codec.codes" in inputs:
                outputs |= of_codec.codec_outputs(executor, codec, inputs)
        return cls(inputs, outputs)

    @classmethod
    def read(cls, bundle: Bundle) -> "Golden":
        path = bundle.file(GOLDEN)
        try:
            tensors = load(path.read_bytes())
        except (SafetensorError, OSError) as error:
            raise Error(f"{path} is damaged ({error}). {CURE}") from error
        inputs, outputs = (
            {name.removeprefix(side): tensor for name, tensor in tensors.items() if name.startswith(side)}
            for side in ("in.", "out.")
        )
        return cls(inputs, outputs)

    def to_bytes(self) -> bytes:
        tensors = {f"in.{name}": tensor for name, tensor in self.inputs.items()}
        tensors |= {f"out.{name}": thinned(tensor) for name, tensor in self.outputs.items()}
        return save({name: tensor.contiguous() for name, tensor in tensors.items()})

    def replay(self, executor: Executor) -> list[Check]:
        """Check every variant, and the codec."""
        checks, (of_decoder, of_codec) = [], checkers(executor.plan)
        with executor.active():
            for batch, pins in product(executor.variants.batches, executor.variants.sampling):
                checks += of_decoder.check_decoder(executor, self.inputs, self.outputs, batch, pins)
                if executor.device.type == "cuda":
                    checks.append(of_decoder.check_replay(executor, batch, pins))
            if codec := executor.plan.codec:
                checks += check_codec.compare_codec(of_codec.codec_outputs(executor, codec, self.inputs), self.outputs)
        return checks
