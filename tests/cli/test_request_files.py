"""Files of requests as people save them, and reruns after they have changed."""

import json
import shutil
import unicodedata

import pytest
from support import NANO, contents
from support.speech import BUNDLE, stored_nano

import framekiln
from framekiln.cli.batch.requests import read_requests
from framekiln.runtime.outfiles import exclusive

SHORT = ("--seed", 1, "--min-frames", 1, "--max-frames", 1)
WANTED = [("a1", {"prompt": 'Hello, "you".'}), ("b2", {"prompt": "Café; bye."})]
CLEAN = {
    "sheet.csv": 'id,text\na1,"Hello, ""you""."\nb2,Café; bye.\n',
    "excel.CSV": 'sep=;\nMy lines;\n ID ;Text;\na1;"Hello, ""you"".";\n;;\nb2;"Café; bye.";\n',
    "reordered.csv": 'Text, Notes, Name\n"Hello, ""you"".", x, a1\nText, Notes, Name\nCafé; bye., y, b2\n',
    "sheet.tsv": 'id\ttext\na1\tHello, "you".\n\t\nb2\tCafé; bye.\n',
    "unicode text.txt": 'id\ttext\na1\t"Hello, ""you""."\nb2\tCafé; bye.\n',
    "bare.tsv": 'a1\tHello, "you".\nb2\tCafé; bye.\n',
    "metadata.csv": 'a1|Hello, u.|Hello, "you".\nb2|Café; bye.|\n',
    "filelist.txt": 'wavs/a1.wav|Hello, "you".\nwavs/b2.wav|Café; bye.\n',
    "lines.jsonl": '{"ID": "a1", "Text": "Hello, \\"you\\"."}\n\n{"id": "b2", "text": "Café; bye."}\n',
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("framekiln.cli.running.load_model", lambda *arguments, **options: stored_nano())


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(request.id, request.item) for request in read_requests(path).requests]


def clips(folder):
    return {name: content for name, content in contents(folder).items() if name.endswith(".wav")}


@pytest.mark.parametrize("name", CLEAN)
def test_every_form_gives_the_same_requests_however_it_is_saved(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        for line_end in ("\n", "\r\n", "\r", "\n\n"):
            for text in (CLEAN[name], CLEAN[name].rstrip(), f"\n{CLEAN[name]} \n"):
                assert read(tmp_path / name, text.replace("\n", line_end).encode(encoding)) == WANTED


def test_a_corpus_quotes_nothing(tmp_path):
    found = read(tmp_path / "metadata.csv", 'a1|"Go on\nb2|and stop"\nc3|"Why?" he said.\n')
    assert [item["prompt"] for _, item in found] == ['"Go on', 'and stop"', '"Why?" he said.']


def test_a_speakers_cell_is_not_the_text(tmp_path):
    found = read(tmp_path / "train.txt", "a1|Hello there.|0\nb2|ann|Hello there.\n")
    assert [item["prompt"] for _, item in found] == ["Hello there."] * 2


def test_a_transcript_may_be_a_file_however_it_is_saved(run, tmp_path):
    def codes(transcript):
        voice = ("--voice", NANO / "reference.wav", "--transcript", transcript)
        return run("generate", BUNDLE, "Hi.", *voice, "--temperature", 0, "--min-frames", 8, "--max-frames", 8).out

    (tmp_path / "clip.TXT").write_text("The ships\nsail.\n\n", encoding="utf-16", newline="\r\n")
    assert codes("clip.TXT") == codes("The ships sail.") != codes("clip")


def test_columns_are_settings(tmp_path, capsys):
    text = "id,text,Seed,top-p,mono,voice,transcript,accent\n007,12,7.0,0.5,TRUE,a.wav,1984,Ann\n"
    wanted = {
        "prompt": "12",
        "seed": 7,
        "top_p": 0.5,
        "mono": True,
        "voice": [tmp_path / "a.wav"],
        "transcript": "1984",
    }
    assert read(tmp_path / "a.csv", text) == [("007", wanted)]
    assert "not read: 'accent'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    ['["Hello," he said.]\nBye.', '{"Hello," he said.}\nBye.', "Text\nHello, there.", "Yes|no, he said.", "[1]\n[2]"],
)
def test_text_that_looks_like_something_else_is_text(tmp_path, text):
    assert read(tmp_path / "stage.txt", text) == [(None, {"prompt": line}) for line in text.split("\n")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Hello there.\nBye.".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("a.txt", "Café".encode("cp1252"), "not UTF-8"),
        ("a.csv", "key,line\ngreet,Hello there.", "no header with a column named text"),
        ("a.tsv", "key\tline\na1\tHello.\na2\tBye.", "no header with a column named text"),
        ("a.csv", 'id,text\na,"Hello\nb,Bye', "line 2, is not valid CSV"),
        ("a.csv", "id,text,Text\na,b,c", "two columns named text"),
        ("a.csv", "id,text\n,\n", "no rows"),
        ("a.json", '[\n {"text": "A"}\n]', "JSON array"),
        ("a.json", '{\n "text": "A"\n}', "over several lines"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(framekiln.Error, match=message):
        read(tmp_path / name, content)


def test_a_table_is_spoken_by_its_ids_and_a_bad_row_fails_alone(run, tmp_path):
    (tmp_path / "a.csv").write_text('id,text\ngreet,"Hello, there."\nsplit,Hello, there.\nempty,\n')
    printed = run("speak", BUNDLE, "-i", "a.csv", "-o", "out", *SHORT, status=2)
    assert "line 3: It has more cells" in printed.err and "line 4: Its text is empty" in printed.err
    run("speak", BUNDLE, "Hello, there.", "-o", "greet.wav", *SHORT)
    assert clips(tmp_path / "out") == {"greet.wav": (tmp_path / "greet.wav").read_bytes()}
    assert run("speak", BUNDLE, "-i", "a.csv", "--show-text").out == "greet\tHello, there.\n"
    assert "Give -o a folder" in run("speak", BUNDLE, "-i", "a.csv", "-o", "all.wav", status=2).err


def test_ids_in_any_script_whole_floats_and_lines_with_nothing_to_say(run, tmp_path):
    ids = ["नमस्ते", "สวัสดี", unicodedata.normalize("NFD", "café")]
    lines = [*({"id": name, "text": "Hi.", "seed": 7.0} for name in ids), {"text": "* * *"}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    printed = run("speak", BUNDLE, "-i", "a.jsonl", "-o", "out", *SHORT)
    assert "line 4: skipped" in printed.err and "1 skipped" in printed.out
    run("speak", BUNDLE, "Hi.", "-o", "hi.wav", *SHORT, "--seed", 7)
    assert clips(tmp_path / "out") == {f"{name}.wav": (tmp_path / "hi.wav").read_bytes() for name in ids}


def test_a_second_run_is_refused_and_harms_nothing(run, tmp_path):
    (tmp_path / "a.txt").write_text("One.")
    run("speak", BUNDLE, "-i", "a.txt", "-o", "out", *SHORT)
    before = contents(tmp_path / "out")
    for command, output, journal in (("speak", "out", "out/a.wav.jsonl"), ("generate", "a.jsonl", "a.jsonl")):
        with exclusive(tmp_path / journal):
            assert "Another run is writing" in run(command, BUNDLE, "-i", "a.txt", "-o", output, status=2).err
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    "names", [("en/lines.txt", "de/lines.txt"), (f"{'x' * 40}1.txt", f"{'x' * 40}2.txt"), ("कि.txt", "का.txt")]
)
def test_two_files_in_one_folder_lose_nothing(run, tmp_path, names):
    made = []
    for name, text in zip(names, ("One.\nOK.", "Eins.\nOK."), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        assert run("speak", BUNDLE, "-i", name, "-o", "out", *SHORT).out.startswith("2 done")
        made.append(clips(tmp_path / "out"))
    assert len(made[1]) == 4 and made[0].items() <= made[1].items()
    for name in names:
        assert run("speak", BUNDLE, "-i", name, "-o", "out", *SHORT).out.startswith("0 done, 2 done before")


def test_a_file_that_moved_resumes_and_another_does_not_take_its_results(run, tmp_path):
    (tmp_path / "a.txt").write_text("One.\nTwo.")
    run("generate", BUNDLE, "-i", "a.txt", "-o", "codes", *SHORT)
    (tmp_path / "moved").mkdir()
    (tmp_path / "a.txt").rename("moved/a.txt")
    assert run("generate", BUNDLE, "-i", "moved/a.txt", "-o", "codes", *SHORT).out.startswith("0 done, 2 done before")
    (tmp_path / "a.txt").write_text("Eins.")
    assert "another a.txt" in run("generate", BUNDLE, "-i", "a.txt", "-o", "codes", *SHORT, status=2).err


def test_a_rerun_does_only_what_changed(run, tmp_path):
    def rerun(text):
        (tmp_path / "a.txt").write_text(text)
        return run("speak", BUNDLE, "-i", "a.txt", "-o", "out", "--voice", "v.wav", *SHORT).out

    shutil.copy(NANO / "reference.wav", "v.wav")
    rerun("One.\nTwo.\nThree.")
    first = clips(tmp_path / "out")
    assert rerun("\nOne.\nTwo.\nThree.").startswith("0 done, 3 done before, 3 cut off or empty, 0 stale")
    (tmp_path / "out/a-000001.wav").write_bytes(b"")
    (tmp_path / "out/a-000003.wav").write_bytes(first["a-000003.wav"][:100])
    assert rerun("\nOne.\nTwo.\nThree.").startswith("2 done, 1 done before")
    assert clips(tmp_path / "out") == first
    longer = "Title.\nOne.\nAnd.\nTwo.\nThree.\nEnd."
    assert rerun(longer).startswith("3 done, 3 done before")
    files = [json.loads(line)["file"] for line in (tmp_path / "out/a.wav.jsonl").read_text().splitlines()]
    assert files == sorted(clips(tmp_path / "out")) and first.items() <= clips(tmp_path / "out").items()
    shutil.copyfile(NANO / "reference_mono.wav", tmp_path / "new.wav")
    (tmp_path / "new.wav").replace("v.wav")
    assert rerun(longer).startswith("6 done, 0 done before")
