"""tokenizer.json, under the installed release of tokenizers. `make test-install` tries the newest."""

import json

import pytest
from support.hybrid_models import QWEN

import framekiln
from framekiln.artifacts.manifest import Prompt
from framekiln.runtime.text.tokenizer import open_tokenizer

FILE = QWEN.checkpoint / "tokenizer.json"
PROMPT = Prompt("chat", "tokenizers", FILE.name)
SIZE = 384


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    document = json.loads(FILE.read_bytes())
    document["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 200}, "direction": "Right", "pad_to_multiple_of": None}
    document["padding"] = padding | {"pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    (tmp_path / FILE.name).write_text(json.dumps(document))
    tokenizer = open_tokenizer(PROMPT, tmp_path / FILE.name, SIZE)
    case = next(case for case in QWEN.cases["greedy"] if case["name"] == "long")
    ids = tokenizer.encode(case["settings"]["prompt_text"])
    assert ids == QWEN.data[case["input"]].tolist()
    assert tokenizer.decode(ids) == case["settings"]["prompt_text"]


@pytest.mark.parametrize("content", [b"", b"{}", b"[1]", b"\xff\xfe", b'{"model": {"type": "Other"}}'])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / FILE.name).write_bytes(content)
    with pytest.raises(framekiln.Error, match=r"tokenizer\.json is not a readable tokenizer"):
        open_tokenizer(PROMPT, tmp_path / FILE.name, SIZE)
