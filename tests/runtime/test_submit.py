"""`submit` on real bundles, and a model among interrupts, forks and other threads."""

import asyncio
import gc
import os
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import FIXTURES, NANO, TEXT, assert_within, free_slots
from support.fake_loop import interrupted

import framekiln
from framekiln.runtime.execution.precision import exact_convolutions, exact_products
from framekiln.runtime.scheduling.driver import Driver

SHORT = {"seed": 1, "min_frames": 5, "max_frames": 5}


def joined(pieces):
    return torch.cat([piece.waveform for piece in pieces], dim=1)


async def read(handle):
    return [piece async for piece in handle]


def test_every_way_of_reading_gives_what_speak_does(nano):
    settings = SHORT | {"voice": NANO / "reference.wav"}
    wanted = nano.speak(TEXT, **settings).waveform
    handle = nano.submit(TEXT, **settings)
    assert isinstance(handle, framekiln.Handle)
    assert_within(joined(handle), wanted, 0)
    assert_within(handle.result().waveform, wanted, 0)
    pieces = asyncio.run(read(nano.submit(TEXT, **settings)))
    assert_within(joined(pieces), wanted, 0)
    pieces[0].waveform.zero_()  # an ordinary tensor
    fed = nano.submit(**settings)
    fed.feed(TEXT)
    fed.close()
    assert_within(fed.result().waveform, wanted, 0)


def test_codes_and_candidates(nano):
    handle = nano.submit(TEXT, audio=False, n=2, **SHORT)
    wanted = [output.codes.tolist() for output in nano.generate(TEXT, n=2, **SHORT)]
    assert [output.codes.tolist() for output in handle] == wanted
    assert [output.codes.tolist() for output in handle.result()] == wanted


def test_a_text_model(text_bundle):
    model = framekiln.load(text_bundle)
    settings = {"seed": 1, "max_tokens": 9, "stop_ids": []}
    wanted = model.generate("Hello", **settings)
    handle = model.submit("Hello", **settings)
    assert "".join(piece.text for piece in asyncio.run(read(handle))) == wanted.text
    assert handle.result().tokens.tolist() == wanted.tokens.tolist()
    with pytest.raises(framekiln.Error, match="Only speech"):
        model.submit()


def test_what_submit_refuses_at_once(cpu_nano):
    for text, settings, message in ((None, {"top_p": 7}, "top_p"), (None, {"n": 2}, "whole text"), ("", {}, "empty")):
        with pytest.raises(framekiln.Error, match=message):
            cpu_nano.submit(text, **settings)
    with pytest.raises(framekiln.Error, match="Leave out preprocess"):
        cpu_nano.encode_voice(NANO / "reference.wav", preprocess=True)


def test_a_dropped_model_needs_no_collection(cpu_bundle):
    model = framekiln.load(cpu_bundle)
    gc.disable()
    try:
        model.speak(TEXT, **SHORT)
        next(model.stream(iter([TEXT]), **SHORT))
        executor = weakref.ref(model._executor)
        del model
        assert executor() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # some fall as a generator closes
def test_interrupts_leave_the_model_and_the_thread_as_they_were(cpu_bundle):
    model = framekiln.load(cpu_bundle)
    settings = {"seed": 1, "min_frames": 1, "max_frames": 1, "n": 2}
    wanted = joined(model.speak("Hi.", **settings))
    moments = interrupted(lambda: model.speak("Hi.", **settings), None)
    for moment in random.Random(0).sample(range(moments), 60):
        interrupted(lambda: model.speak("Hi.", **settings), moment)
        assert not torch.is_inference_mode_enabled()
        assert_within(joined(model.speak("Hi.", **settings)), wanted, 0)
        assert free_slots(model) == [0, 1, 2]
    assert model.metrics.finished["error"] > 30


def in_a_fork(work):
    """The child's exit status: 0 if `work` gives True, and 2 for an error that says what to do."""
    child = os.fork()
    if child:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 1
    try:
        threading.Timer(60, os._exit, [3]).start()
        status = 0 if work() else 1
    except framekiln.Error as error:
        status = 2 if "Load only after the fork" in str(error) else 1
    finally:
        os._exit(status)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_works_with_one_thread_and_is_refused_with_more(cpu_bundle, cpu_nano):
    wanted = cpu_nano.generate(TEXT, **SHORT).codes

    def generate(threads, model=lambda: cpu_nano):
        torch.set_num_threads(threads)
        return torch.equal(model().generate(TEXT, **SHORT).codes, wanted)

    assert in_a_fork(lambda: generate(1)) == 0
    assert in_a_fork(lambda: generate(2)) == 2
    assert in_a_fork(lambda: generate(2, lambda: framekiln.load(cpu_bundle))) == 2
    assert cpu_nano._driver.run(lambda: in_a_fork(lambda: generate(1))) == 2  # in the middle of a round


FORKS_AND_EXITS = """
import os, signal, sys, torch, framekiln

torch.set_num_threads(2)
model = framekiln.load(sys.argv[1])
model.speak("Hello.", min_frames=2, max_frames=2)
if not os.fork():
    signal.alarm(30)
    sys.exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_fork_of_a_process_with_an_onnx_model_can_exit():
    subprocess.run([sys.executable, "-c", FORKS_AND_EXITS, FIXTURES / "release-0.1.0" / "nano-onnx"], check=True)


@pytest.mark.parametrize(("exact", "operation"), [(exact_products, "matmul"), (exact_convolutions, "conv")])
def test_float32_stays_exact_until_the_last_model_has_left(exact, operation):
    backend = getattr(torch.backends.mkldnn, operation)
    before = backend.fp32_precision
    backend.fp32_precision = "bf16"
    first = exact(torch.device("cpu"))
    try:
        with ThreadPoolExecutor(1) as other:
            other.submit(first.__enter__).result()
            with exact(torch.device("cpu")):
                other.submit(first.__exit__, None, None, None).result()
                assert backend.fp32_precision == "ieee"
        assert backend.fp32_precision == "bf16"
    finally:
        backend.fp32_precision = before


def test_streams_go_on_during_a_long_decode(nano, monkeypatch):
    chunk = nano.manifest.plan.codec.max_chunk
    codes = torch.randint(64, (4 * chunk + 1, 6), generator=torch.Generator().manual_seed(0))
    settings = {"seed": 1, "min_frames": 40, "max_frames": 40}
    wanted = nano.speak(TEXT, **settings).waveform
    with nano._executor.active():
        whole = nano._codec.decode(0, 0, codes)
    stream = nano.submit(TEXT, **settings)
    progress = []
    run = Driver.run

    def then_a_round(driver, work):
        """As another thread that waits for the lock would."""
        result = run(driver, work)
        run(driver, driver.scheduler.round)
        progress.append(stream.usage.generated)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Driver, "run", then_a_round)
        assert_within(nano.decode(codes).waveform, whole, 0)
    assert len(set(progress)) >= 5
    assert_within(stream.result().waveform, wanted, 0)
