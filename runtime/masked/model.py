"""The public face of a bundle whose model fills in masked frames."""

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error, check_count
from ..audio import Audio, Clip, read_clip
from ..codecs.bidirectional import BidirectionalCodec
from ..execution.executor import Executor
from ..families.omnivoice import finishing
from ..families.omnivoice.intake import MaskedIntake
from ..families.omnivoice.text import sentences
from ..model import Model
from ..scheduling.tickets import Ticket
from ..scheduling.turns import Turns
from ..stepwise.frame_sampler import FrameSampler
from ..stepwise.intake import check_text
from ..voice import RecentVoices, Voice, check_codes
from .engine import MaskedEngine
from .scheduling import MaskedMetrics, MaskedScheduler, MaskedTicket
from .settings import check_flag


class MaskedModel(Model):
    """Made by `load`. With `low_memory` it captures no graphs, and holds only weights between requests."""

    _engine: Any  # a MaskedEngine
    _intake: Any  # a MaskedIntake
    _codec: Any  # a BidirectionalCodec, if there is one
    _sentences = staticmethod(sentences)
    metrics: MaskedMetrics

    def __init__(
        self,
        bundle: Bundle,
        executor: Executor,
        *,
        slots: int | None = None,
        prefill_chunk: int | None = None,
        graphs: bool = True,
        low_memory: bool = False,
    ) -> None:
        self.manifest = bundle.manifest
        self.device = executor.device
        self._executor = executor
        self._plan = plan = self.manifest.plan
        if prefill_chunk is not None:
            raise Error(f"{plan.family} has no prefill. Leave out prefill_chunk.")
        batch = max(executor.variants.batches)
        self._low_memory = check_flag("low_memory", low_memory)
        self.slots = max(2, batch) if slots is None else check_count("slots", slots, 1, 4096)
        self._voices = RecentVoices()
        self._encoding = threading.Lock()
        assert plan.prompt is not None
        self._intake = MaskedIntake(bundle, plan.prompt, executor.variants)
        with executor.active():
            pool = executor.graphs(graphs and not low_memory)
            self._engine = MaskedEngine(executor, pool, batch, self.slots)
            self._codec = BidirectionalCodec(executor, plan.codec, pool) if plan.codec else None
        self._rest = partial(_give_back, self.device) if low_memory else lambda: None
        self._turn = Turns(executor, MaskedScheduler(self._engine, self.device, self._rest))
        _give_back(self.device)  # what warming up took

    def check_settings(self, *, audio: bool = False, **settings: Any) -> None:
        if audio:
            self._need_codec()
        self._intake.check(settings, self.encode_voice)

    def frame_sampler(self, **settings: Any) -> FrameSampler:
        raise Error(f"{self._plan.family} fills all frames at once and has no frame part. Use generate or speak.")

    def encode_voice(self, clip: Clip, transcript: str | None = None, *, preprocess: bool = True) -> Voice:
        """Encode a reference clip, for use in many calls. `preprocess` shortens its silences first."""
        spec = self._need_codec().spec
        if transcript is not None:
            check_text("The transcript", transcript)
        samples, level = finishing.raised(read_clip(clip, spec, self._plan.decoder.context)[0].numpy())
        if check_flag("preprocess", preprocess):
            samples = finishing.tight_clip(samples, spec.sample_rate)
        with self._encoding:
            codes = self._voices.codes(torch.from_numpy(samples), self._encode)
        return Voice(codes.clone(), transcript, spec.fingerprint, level)

    def decode(self, codes: Tensor) -> Audio:
        """The audio of codes [frames, n], which are the first n codebooks, as the codec gives it."""
        spec = self._need_codec().spec
        check_codes("The codes", codes, range(1, spec.codebooks + 1), spec.codebook_size)
        with self._turn(), self.metrics.timing("codec"):
            samples = self._codec.decode(codes)
            self._rest()
        return Audio(samples[None].clone(), spec.sample_rate)

    def _encode(self, samples: Tensor) -> Tensor:
        with self._turn(), self.metrics.timing("encoding"):
            with self._codec.encoder() as encoder:
                codes = encoder.encode(samples)
            del encoder
            if self._low_memory:
                self._codec.unload_encoder()
            self._rest()
        return codes

    def _tickets(
        self, prompt: object, settings: Mapping[str, Any], *, audio: bool = False, streamed: bool = False
    ) -> list[Ticket]:
        if audio:
            self._need_codec()
            check_text("The text", prompt)
        jobs = self._intake.jobs(prompt, settings, self.encode_voice, by_sentence=streamed)
        return [MaskedTicket(job, self._codec if audio else None, self.metrics, streamed=streamed) for job in jobs]


def _give_back(device: torch.device) -> None:
    """A CPU's large blocks go back to the system by themselves."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
