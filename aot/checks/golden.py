"""Golden inputs and outputs: recorded from the eager model, kept in the bundle, and replayed on compiled programs."""

from dataclasses import dataclass
from itertools import product
from typing import Protocol

from safetensors import SafetensorError
from safetensors.torch import load, save

from ...artifacts.bundle import CURE, GOLDEN, Bundle
from ...artifacts.errors import Error
from ...artifacts.manifest import Check, Codec, Pins, Plan
from ...runtime.execution.executor import Executor
from . import bidirectional_codec, causal_codec, masked, stepwise
from .measures import Tensors, compare_codec, thinned


class DecoderChecks(Protocol):
    """A module that runs one kind of decoder on fixed cases."""

    def decoder_inputs(self, plan: Plan) -> Tensors: ...

    def decoder_outputs(self, executor: Executor, inputs: Tensors, batch: int, pins: Pins) -> Tensors: ...

    def check_decoder(
        self, executor: Executor, inputs: Tensors, wanted: Tensors, batch: int, pins: Pins
    ) -> list[Check]: ...

    def check_replay(self, executor: Executor, batch: int, pins: Pins) -> Check: ...


class CodecChecks(Protocol):
    """A module that runs one kind of codec on fixed inputs."""

    def codec_inputs(self, plan: Plan, spec: Codec) -> Tensors: ...

    def codec_outputs(self, executor: Executor, spec: Codec, inputs: Tensors) -> Tensors: ...


_CODEC_CHECKS: dict[str, CodecChecks] = {"causal": causal_codec, "bidirectional": bidirectional_codec}


def decoder_checks(plan: Plan) -> DecoderChecks:
    if plan.decoder.masked:
        return masked
    return stepwise


def make_inputs(plan: Plan) -> Tensors:
    inputs = decoder_checks(plan).decoder_inputs(plan)
    if plan.codec:
        inputs |= _CODEC_CHECKS[plan.codec.kind].codec_inputs(plan, plan.codec)
    return inputs


@dataclass(frozen=True)
class Golden:
    inputs: Tensors
    outputs: Tensors

    @classmethod
    def record(cls, executor: Executor, inputs: Tensors) -> "Golden":
        variants = executor.variants
        codec = executor.plan.codec
        of_decoder = decoder_checks(executor.plan)
        with executor.active():
            outputs = of_decoder.decoder_outputs(executor, inputs, variants.batches[0], variants.sampling[-1])
            if codec and "codec.codes" in inputs:
                executor.empty_cache()
                outputs |= _CODEC_CHECKS[codec.kind].codec_outputs(executor, codec, inputs)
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

    def of_codec(self) -> "Golden":
        inputs, outputs = (
            {name: tensor for name, tensor in side.items() if name.startswith("codec.")}
            for side in (self.inputs, self.outputs)
        )
        return Golden(inputs, outputs)

    def replay(self, executor: Executor, *, with_codec: bool = True) -> list[Check]:
        """Check every variant, and the codec."""
        checks = []
        of_decoder = decoder_checks(executor.plan)
        with executor.active():
            for batch, pins in product(executor.variants.batches, executor.variants.sampling):
                checks += of_decoder.check_decoder(executor, self.inputs, self.outputs, batch, pins)
                if executor.device.type == "cuda":
                    checks.append(of_decoder.check_replay(executor, batch, pins))
            codec = executor.plan.codec
            if codec and with_codec:
                executor.empty_cache()
                found = _CODEC_CHECKS[codec.kind].codec_outputs(executor, codec, self.inputs)
                checks += compare_codec(found, self.outputs, codec.dtype)
        return checks
