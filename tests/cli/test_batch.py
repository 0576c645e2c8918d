"""Files of requests, and audio through a pipe."""

import io
import json
import os
import shutil

import pytest
import soundfile
import torch
from support import NANO, TEXT, assert_within, edited_bundle

import framekiln
from framekiln.cli.main import main

OPTIONS = ("--seed", 1, "--min-frames", 3, "--max-frames", 3)
SETTINGS = {"seed": 1, "min_frames": 3, "max_frames": 3}


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_holds(file, audio):
    assert_within(torch.from_numpy(soundfile.read(file, dtype="float32")[0]).T, audio.waveform.clamp(-1, 1), 1e-4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_plain_lines_with_one_that_has_nothing_to_say(run, cpu_bundle, cpu_nano, tmp_path, encoding):
    (tmp_path / "in.txt").write_text(f"{TEXT}\n\n...\nBring bread.\n", encoding=encoding, newline="\r\n")
    printed = run("speak", cpu_bundle, "--input", tmp_path / "in.txt", "-o", tmp_path / "out", *OPTIONS)
    assert "line 3: skipped, since it has nothing to say" in printed.err
    found = records(tmp_path / "out" / "in.wav.jsonl")
    assert [record.get("file") for record in found] == ["in-000001.wav", None, "in-000004.wav"]
    assert_holds(tmp_path / "out" / "in-000001.wav", cpu_nano.speak(TEXT, **SETTINGS))


def test_json_lines(run, cpu_bundle, cpu_nano, tmp_path):
    shutil.copy(NANO / "reference.wav", tmp_path / "anna.wav")
    good = {"id": "grüße", "text": TEXT, "voice": "anna.wav", "seed": 7}
    bad = ["{", "[]", '{"text": 5}', '{"text": "A", "id": "../x"}', '{"text": "A", "sead": 1}', json.dumps(good)]
    (tmp_path / "in.jsonl").write_text("\n".join([json.dumps(good), *bad]))
    run(
        "speak", cpu_bundle, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out", "--format", "flac", *OPTIONS, status=2
    )
    assert ["error" in record for record in records(tmp_path / "out" / "in.flac.jsonl")] == [False] + [True] * 6
    assert_holds(tmp_path / "out" / "grüße.flac", cpu_nano.speak(TEXT, tmp_path / "anna.wav", **SETTINGS | {"seed": 7}))


def test_resuming(run, cpu_bundle, tmp_path, monkeypatch):
    lines, out, saved, save = [f"Line {n}." for n in range(9)], tmp_path / "out", [], framekiln.Audio.save
    command = ("speak", cpu_bundle, "-i", tmp_path / "in.txt", "-o", out, *OPTIONS)

    def save_five(audio, path):
        if len(saved) == 5:
            raise KeyboardInterrupt
        saved.append(save(audio, path))

    (tmp_path / "in.txt").write_text("\n".join(lines))
    with monkeypatch.context() as patch:
        patch.setattr(framekiln.Audio, "save", save_five)
        run(*command, status=130)
    with (out / "in.wav.jsonl").open("a") as file:
        file.write('{"source": "in.txt", "id": "in-0')
    assert run(*command).out.startswith("4 done, 5 done before")
    (out / "in-000002.wav").unlink()
    (tmp_path / "in.txt").write_text("\n".join([*lines[:8], "Changed."]))
    assert run(*command).out.startswith("2 done, 7 done before")
    assert run(*command, "--top-k", 3).out.startswith("9 done, 0 done before")
    assert [record["line"] for record in records(out / "in.wav.jsonl")] == list(range(1, 10))


def test_no_other_file_is_overwritten(run, cpu_bundle, tmp_path):
    shutil.copy(NANO / "reference.wav", tmp_path / "anna.wav")
    (tmp_path / "own.jsonl").write_text('{ "id": "anna", "text": "One.", "voice": "anna.wav"}')
    for _ in range(2):
        assert (
            "was not made"
            in run("speak", cpu_bundle, "-i", tmp_path / "own.jsonl", "-o", tmp_path, *OPTIONS, status=2).err
        )
    assert (tmp_path / "anna.wav").read_bytes() == (NANO / "reference.wav").read_bytes()
    for chapter in ("one", "two"):
        (tmp_path / chapter).write_text(chapter)
        run("speak", cpu_bundle, "-i", tmp_path / chapter, "-o", tmp_path / "book", *OPTIONS)
    assert sorted(path.name for path in (tmp_path / "book").glob("*.wav")) == ["one-000001.wav", "two-000001.wav"]


def test_results_of_removed_lines_are_marked(run, text_bundle, tmp_path):
    command = ("generate", text_bundle, "-i", tmp_path / "in", "-o", tmp_path / "out", "--max-tokens", 1)
    for text, stale in (("A\nB", [False, False]), ("A", [False, True]), ("A\nB", [False, False])):
        (tmp_path / "in").write_text(text)
        run(*command)
        assert ["stale" in record for record in records(tmp_path / "out")] == stale
    assert run(*command, "--top-p", 7, status=2).err.count("top_p must be") == 1
    (tmp_path / "in").write_text('[{"text": "A"}]')
    assert "JSON array" in run(*command, status=2).err


def test_generating_keeps_the_order_and_overwrites_no_other_file(run, text_bundle, tmp_path):
    counts = (9, 1, 5)
    (tmp_path / "in").write_text("".join(json.dumps({"prompt": "Hello", "max_tokens": n}) + "\n" for n in counts))
    run("generate", text_bundle, "-i", tmp_path / "in", "-o", tmp_path / "out.jsonl")
    wanted = framekiln.load(text_bundle).generate("Hello", max_tokens=9).tokens.tolist()
    assert [record["tokens"] for record in records(tmp_path / "out.jsonl")] == [wanted[:n] for n in counts]
    for content in ("notes", '{"id": "a", "text": "mine"}', '{"id": "a", "text": "mine"}\n'):
        (tmp_path / "other").write_text(content)
        assert (
            "does not hold"
            in run("generate", text_bundle, "-i", tmp_path / "in", "-o", tmp_path / "other", status=2).err
        )
        assert (tmp_path / "other").read_text() == content
    assert "either a text or" in run("generate", text_bundle, status=2).err


def test_generating_takes_any_id_and_starts_again_with_another_context(run, text_bundle, tmp_path):
    ids = ["HumanEval/0", "a", "A", "a"]
    (tmp_path / "in").write_text("".join(json.dumps({"id": name, "text": "Hello"}) + "\n" for name in ids))
    options = ("-i", tmp_path / "in", "-o", tmp_path / "out", "--max-tokens", 1)
    assert "line 4: Its id 'a' is another line's" in run("generate", text_bundle, *options, status=2).err
    found = records(tmp_path / "out")
    assert [record["id"] for record in found if "tokens" in record] == ids[:3]

    shorter = edited_bundle(text_bundle, tmp_path / "shorter", lambda m: m["plan"]["decoder"].update(context=99))
    assert run("generate", shorter, *options, status=2).out.startswith("3 done, 0 done before")
    unnamed = ({key: value for key, value in record.items() if key != "bundle"} for record in found)
    (tmp_path / "out").write_text("".join(json.dumps(record) + "\n" for record in unnamed))
    assert run("generate", shorter, *options, status=2).out.startswith("0 done, 3 done before")
    os.mkfifo(tmp_path / "pipe")
    assert "does not hold" in run("generate", text_bundle, *options[:3], tmp_path / "pipe", status=2).err


def test_raw_standard_input_keeps_its_white_space(run, text_bundle, monkeypatch):
    text, options = "def f():\n    ", ("--raw", "--max-tokens", 8, "--json")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(f"{text}\n".encode())))
    piped, given, stripped = (run("generate", text_bundle, item, *options).out for item in ("-", text, text.strip()))
    assert piped == given != stripped


def test_an_answer_goes_to_a_narrow_terminal_and_to_a_reader_that_leaves(text_bundle, tmp_path, monkeypatch):
    command = ["generate", str(text_bundle), "Hello", "--temperature", "9", "--seed", "1", "--max-tokens", "40"]
    reader, writer = os.pipe()
    os.close(reader)
    for target in (tmp_path / "out", writer):
        with io.FileIO(target, "w") as file, monkeypatch.context() as patch:
            patch.setattr("sys.stdout", io.TextIOWrapper(file, "ascii"))
            with pytest.raises(SystemExit, match="0"):
                main(command)
    wanted = framekiln.load(text_bundle).generate("Hello", temperature=9, seed=1, max_tokens=40).text + "\n"
    assert (wanted.isascii(), (tmp_path / "out").read_bytes()) == (False, wanted.encode("ascii", "replace"))


def test_piping(cpu_bundle, cpu_nano, capsysbinary):
    with pytest.raises(SystemExit, match="0"):
        main([str(word) for word in ("speak", cpu_bundle, TEXT, "-o", "-", *OPTIONS)])
    assert_holds(io.BytesIO(capsysbinary.readouterr().out), cpu_nano.speak(TEXT, **SETTINGS))
