"""Golden inputs and outputs: recorded from the eager model, kept in the bundle, and replayed on compiled programs."""

from dataclasses import dataclass
from itertools import product

from safetensors import SafetensorError
from safetensors.torch import load, save

from ..artifacts.bundle import CURE, GOLDEN, Bundle
from ..artifacts.errors import Error
from ..artifacts.manifest import Check, Plan
from ..runtime.executor import Executor
from .check_codec import codec_inputs, codec_outputs, compare_codec
from .check_decoder import check_decoder, check_replay, decoder_inputs, decoder_outputs
from .measures import Tensors, thinned


def make_inputs(plan: Plan) -> Tensors:
    return decoder_inputs(plan) | (codec_inputs(plan, plan.codec) if plan.codec else {})


@dataclass(frozen=True)
class Golden:
    inputs: Tensors
    outputs: Tensors

    @classmethod
    def record(cls, executor: Executor, inputs: Tensors) -> "Golden":
        variants, codec = executor.variants, executor.plan.codec
        with executor.active():
            outputs = decoder_outputs(executor, inputs, variants.batches[0], variants.sampling[-1])
            if codec and "codec.codes" in inputs:
                outputs |= codec_outputs(executor, codec, inputs)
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
        checks = []
        with executor.active():
            for batch, pins in product(executor.variants.batches, executor.variants.sampling):
                checks += check_decoder(executor, self.inputs, self.outputs, batch, pins)
                if executor.device.type == "cuda":
                    checks.append(check_replay(executor, batch, pins))
            if codec := executor.plan.codec:
                checks += compare_codec(codec_outputs(executor, codec, self.inputs), self.outputs)
        return checks
