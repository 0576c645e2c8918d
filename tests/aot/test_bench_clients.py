"""What `bench --concurrency` makes of its clients' findings, and its options against a stored bundle."""

import json

import pytest
from support.speech import BUNDLE

import framekiln
from framekiln.aot.bench.clients import Findings, Heard, judge
from framekiln.aot.bench.concurrency import summary


def test_a_player_starts_with_the_first_piece():
    fed = judge(10.0, [(10.1, 0.5), (10.6, 0.5), (11.0, 1.0)], new_voice=False)
    assert (fed.real_time_factor, fed.first_audio_ms, fed.underran) == (0.5, pytest.approx(100), False)
    assert judge(10.0, [(10.1, 0.5), (10.7, 1.5)], new_voice=False).underran


def test_the_processes_findings_add_up_and_new_voices_stand_apart():
    first = Findings([Heard(0.2, 10, False, False), Heard(0.4, 90, True, True)], 30.0, 1, None)
    second = Findings([Heard(0.6, 20, False, False)], 12.0, 2, None)
    load = summary(3, [first, second])
    assert (load.audio_seconds_a_second, load.refused, load.underruns) == (42.0, 3, 1)
    assert (load.first_audio_ms, load.new_voice_ms, load.real_time_factor) == (15, 90, pytest.approx(0.4))
    with pytest.raises(framekiln.Error, match="too long"):
        summary(3, [first, Findings([], 0.0, 0, "too long")])


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--new-voices", 0.9], ["--websocket"]], ids=["new voices", "websocket"])
def test_clients_that_hang_up(run, options):
    command = ("bench", BUNDLE, "--concurrency", 2, "--steps", 4, "--hang-ups", 0.3, *options, "--json")
    (load,) = json.loads(run(*command).out)
    assert load["audio_seconds_a_second"] > 0
    assert (load["new_voice_ms"] is None) == (options == ["--websocket"])


def test_options_that_do_not_go_together(run):
    assert "--concurrency" in run("bench", BUNDLE, "--hang-ups", 0.1, status=2).err
    assert "0.9" in run("bench", BUNDLE, "--concurrency", 1, "--hang-ups", 1, status=2).err
    assert "clip" in run("bench", BUNDLE, "--concurrency", 1, "--websocket", "--new-voices", 0.1, status=2).err
