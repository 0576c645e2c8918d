"""`bench --concurrency`: a real server on loopback, and clients that stream from it."""

import http.client
import json
import re
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ...artifacts.bundle import Bundle
from ...artifacts.errors import Error, check_count
from ..backends.compiling import Progress
from ..backends.pool import module_command
from ..order import Device, Location
from .first_output import TEXT, sample_voice

_BYTES_A_SECOND = 2 * 24000  # of pcm
_UTTERANCES = 3  # that each client is timed on
_RAMP = 0.2  # of an utterance's length: the time over which clients arrive


@dataclass(frozen=True)
class Load:
    """One point of the curve."""

    streams: int
    real_time_factor: float  # the mean of each utterance's time to its last byte, over its length
    first_audio_ms: float  # the median
    first_audio_p95_ms: float
    underruns: int  # utterances that a player, starting with the first bytes, would have had to wait for


class _Heard(NamedTuple):
    real_time_factor: float
    first_audio_ms: float
    underran: bool


def bench_concurrency(
    bundle: Location,
    streams: Iterable[int],
    device: Device | None = None,
    *,
    steps: int | None = None,
    paced: bool = False,
    progress: Progress | None = None,
) -> list[Load]:
    """For each count, that many clients keep a request each under way. Every text differs.

    `paced` clients arrive over an utterance's length, and ask for the next only when the last has played.
    """
    counts = [check_count("Each concurrency", size, 1, 4096) for size in streams]
    plan = Bundle.open(bundle).manifest.plan
    report = progress or (lambda _: None)
    if plan.codec is None or plan.prompt is None:
        raise Error("--concurrency times streamed speech, so it needs a whole speech model with its codec.")
    frames = min(125, plan.decoder.context // 4) if steps is None else check_count("steps", steps, 1)
    seconds = frames * plan.codec.hop / plan.codec.sample_rate
    loads = []
    with tempfile.TemporaryDirectory(prefix="framekiln-") as voices:
        sample_voice(plan).save(Path(voices, "default.voice"))
        options = ["--voices", voices, "--slots", str(max(2, *counts)), *(["--device", str(device)] if device else [])]
        with _server(str(bundle), options) as port:
            _listen(port, 0, 1)
            for size in counts:
                report(f"Timing {size} streams")
                loads.append(_summary(size, _crowd(port, size, frames, seconds, paced)))
    return loads


@contextmanager
def _server(bundle: str, options: list[str]) -> Iterator[int]:
    command, environment = module_command("__main__")
    environment.pop("FRAMEKILN_API_KEY", None)
    command += ["serve", bundle, "--port", "0", *options]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            port = re.search(r":(\d+)$", process.stdout.readline())
            if not port:
                raise Error("The server did not start, for the reason above.")
            yield int(port[1])
        finally:
            process.terminate()


def _crowd(port: int, size: int, frames: int, seconds: float, paced: bool) -> list[_Heard]:
    """Unpaced clients are timed only under the full load: from when all have arrived, and all go on until the end."""
    began = time.perf_counter()
    numbers = count()
    enough = [threading.Event() for _ in range(size)]
    ramp = seconds if paced else _RAMP * seconds
    period = seconds if paced else 0.0

    def client(index: int) -> list[_Heard]:
        heard = list[_Heard]()
        turns = count()
        try:
            while not all(event.is_set() for event in ([enough[index]] if paced else enough)):
                time.sleep(max(0, began + ramp * index / size + period * next(turns) - time.perf_counter()))
                timed = (paced or time.perf_counter() > began + ramp) and not enough[index].is_set()
                utterance = _listen(port, next(numbers), frames)
                if timed:
                    heard.append(utterance)
                if len(heard) == _UTTERANCES:
                    enough[index].set()
        finally:
            enough[index].set()
        return heard

    with ThreadPoolExecutor(size) as pool:
        return [heard for own in pool.map(client, range(size)) for heard in own]


def _listen(port: int, number: int, frames: int) -> _Heard:
    request = {"input": f"{number} {TEXT}", "response_format": "pcm", "seed": number}
    body = json.dumps(request | {"min_frames": frames, "max_frames": frames})
    arrivals = []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        began = time.perf_counter()
        connection.request("POST", "/v1/audio/speech", body, {"content-type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise Error(f"The server refused the benchmark's request: {json.load(response)['error']['message']}")
        while chunk := response.read1(2**20):
            arrivals.append((time.perf_counter() - began, len(chunk) / _BYTES_A_SECOND))
    first = arrivals[0][0]
    played = 0.0
    underran = False
    for at, length in arrivals:
        underran = underran or at > first + played
        played += length
    return _Heard(arrivals[-1][0] / played, 1e3 * first, underran)


def _summary(streams: int, heard: list[_Heard]) -> Load:
    factors, firsts, underruns = zip(*heard, strict=True)
    p95 = statistics.quantiles(firsts, n=20, method="inclusive")[-1]
    return Load(streams, statistics.mean(factors), statistics.median(firsts), p95, sum(underruns))
