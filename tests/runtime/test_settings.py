"""Settings as they are declared, with no bundle."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import NANO

import framekiln
from framekiln.artifacts.errors import unknown
from framekiln.recipes.draft import Options
from framekiln.recipes.families import prepare
from framekiln.runtime.server.requests import SpeechRequest
from framekiln.runtime.stepwise.settings import Settings


@pytest.fixture(scope="module")
def plan():
    return prepare(str(NANO / "checkpoint"), Options(codec="none"), outline=True).plan


def test_numbers_may_be_numpys_or_torchs(plan):
    plain = {"seed": 3, "n_vq": 2, "temperature": [0.5, 2], "top_k": (3, 4), "top_p": 0.5, "guidance": 2, "mono": True}
    others = {
        "seed": np.uint64(3),
        "n_vq": torch.tensor(2),
        "temperature": torch.tensor([0.5, 2]),
        "top_k": np.array([3, 4]),
        "top_p": torch.tensor(0.5),
        "guidance": np.float32(2),
        "mono": np.True_,
    }
    found = Settings.check(plan, others)
    assert found.values == Settings.check(plan, plain).values
    assert found.controls[1:3, :3].tolist() == [[0.5, 3, 0.5], [2, 4, 0.5]]


@pytest.mark.parametrize("name", ["seed", "max_frames", "guidance", "stop_top_k", "mono", "transcript"])
@pytest.mark.parametrize("value", [np.ones(2), torch.ones(2), [1], b"1"], ids=lambda value: type(value).__name__)
def test_a_value_of_the_wrong_form_is_refused_by_name(plan, name, value):
    with pytest.raises(framekiln.Error, match=f"^{name} must be"):
        Settings.check(plan, {name: value}, [name])


@pytest.mark.parametrize(
    "name", ["sample_rate", "stop", "speed", "frequency_penalty", "max_tokens", "max_new_tokens", "speaker_id"]
)
def test_another_word_gets_no_suggestion(plan, name):
    with pytest.raises(framekiln.Error, match=rf"'{name}'\. Choose from"):
        Settings.check(plan, {name: 1})


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("sead", "seed"), ("topk", "top_k"), ("TOP_P", "top_p"), ("nvq", "n_vq"), ("max_frame", "max_frames")],
)
def test_a_misspelling_gets_one(plan, typed, meant):
    with pytest.raises(framekiln.Error, match=f"Did you mean '{meant}'"):
        Settings.check(plan, {typed: 1})
    assert f"Did you mean '{meant}'" in str(unknown("name", typed, ["guidance", meant]))


def test_what_may_come_over_http():
    body = (
        '{"input": "A", "stop_top_k": 2, "ref_text": "B", "instructions": "", "seed": 0, "mono": false, "n_vq": null}'
    )
    sent = SpeechRequest.model_validate_json(body).settings()
    assert sent == {"stop_top_k": 2, "transcript": "B", "seed": 0, "mono": False}
    kept_out = {"normalize", "neutral", "n", "text_rows", "max_text_tokens", "chunk_duration", "chunk_threshold"}
    assert not kept_out & SpeechRequest.model_fields.keys()
    assert SpeechRequest.model_validate_json('{"input": "A", "voice": "a.wav", "speed": 2}').settings() == {}


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "framekiln", "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--normalize" in done.stdout
    assert not {"torch", "numpy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
