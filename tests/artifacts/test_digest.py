"""`expect`: every loader refuses any bundle but the one named, before its native code loads."""

import hashlib
import json
import shutil

import pytest
from support import FIXTURES, edited_bundle

import framekiln
from framekiln.artifacts import bundle as bundles
from framekiln.artifacts.bundle import Bundle, parse_digest

DIGEST = "0123456789abcdef" * 4
COMMANDS = [
    ("inspect",),
    ("speak", "Hello.", "-o", "out.wav"),
    ("speak", "-i", "lines.txt", "-o", "out"),
    ("generate", "Hello."),
    ("serve", "--port", 0),
    ("verify",),
    ("bench",),
    ("bench", "--concurrency", 1),
    ("eval",),
    ("build", "-o", "wider", "--batch", 3),
    ("rebind", "model", "-o", "tuned"),
]


@pytest.fixture
def nothing_loads(monkeypatch):
    monkeypatch.setattr("framekiln.runtime.execution.loader.load_programs", lambda *_: pytest.fail("Code was loaded."))


def digest_of(bundle):
    """As the format's page defines the manifest's checksum."""
    document = json.loads((bundle / "manifest.json").read_bytes())
    del document["checksum"]
    return hashlib.sha256(json.dumps(document, separators=(",", ":")).encode()).hexdigest()


@pytest.mark.parametrize(
    "pasted",
    [
        DIGEST,
        DIGEST.upper(),
        f"sha256:{DIGEST}",
        f" SHA256: {DIGEST}\r\n",
        f'"{DIGEST}"',
        f"`{DIGEST}`",
        f"\ufeff{DIGEST[:40]}\n  {DIGEST[40:]}\xa0",
    ],
)
def test_digests_as_people_paste_them(pasted):
    assert parse_digest(pasted) == DIGEST


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ("", "is empty"),
        (" \n", "is empty"),
        ("sha256:", "is empty"),
        (DIGEST[:12], "has 12 digits"),
        (DIGEST + "0", "has 65 digits"),
        (f"md5:{DIGEST}", "not hexadecimal"),
        ("null", "not hexadecimal"),
        ("１" * 64, "not hexadecimal"),
        (False, "type bool"),
    ],
)
def test_a_bad_digest_is_refused_before_the_bundle_is_looked_for(run, given, fault):
    with pytest.raises(framekiln.Error, match=f"{fault}.*framekiln inspect"):
        framekiln.load("absent", expect=given)
    if isinstance(given, str):
        assert fault in run("generate", "absent", "Hello.", "--expect", given, status=2).err


def test_inspect_prints_it_for_a_bundle_of_an_earlier_format(run):
    stored = FIXTURES / "bundle-format-1"
    assert json.loads(run("inspect", stored, "--json").out)["digest"] == digest_of(stored)
    assert f"Digest    {digest_of(stored)}\n" in run("inspect", stored).out


def test_the_named_bundle_runs_wherever_it_is(run, text_bundle, tmp_path):
    moved = shutil.copytree(text_bundle, tmp_path / "moved")
    manifest = moved / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n"))
    digest = digest_of(text_bundle)
    assert len(framekiln.load(moved, expect=digest).generate("Hello.", max_tokens=1).tokens) == 1
    run("generate", moved, "Hello.", "--max-tokens", 1, "--expect", f"sha256:{digest.upper()}")


@pytest.mark.parametrize("words", COMMANDS, ids=str)
def test_every_command_refuses_another(run, cpu_bundle, words, tmp_path, monkeypatch, nothing_loads):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.txt").write_text("Hello.\n")
    refusal = run(words[0], cpu_bundle, *words[1:], "--expect", DIGEST, status=2).err
    assert f"its digest is {digest_of(cpu_bundle)}, not {DIGEST}" in refusal


def test_a_change_to_any_file_is_refused(text_bundle, tmp_path, monkeypatch, nothing_loads):
    """Whether its checksum was brought up to date or not, and however large the file is."""
    monkeypatch.setattr(bundles, "_HASHED_AT_LOAD", 0)
    for number, name in enumerate(Bundle.open(text_bundle).manifest.files):

        def flip(folder, name=name):
            content = (folder / name).read_bytes()
            (folder / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))

        other = edited_bundle(text_bundle, tmp_path / str(number), files=flip)
        with pytest.raises(framekiln.Error, match="not the expected bundle"):
            framekiln.load(other, expect=digest_of(text_bundle))
        shutil.copy(text_bundle / "manifest.json", other)
        with pytest.raises(framekiln.Error, match=f"{name} does not match its checksum"):
            framekiln.load(other, expect=digest_of(text_bundle))


def test_a_changed_manifest_that_keeps_its_checksum_is_refused(text_bundle, tmp_path, nothing_loads):
    manifest = shutil.copytree(text_bundle, tmp_path / "b") / "manifest.json"
    document = json.loads(manifest.read_bytes())
    document["plan"]["defaults"]["temperature"] = 0.123
    manifest.write_text(json.dumps(document))
    with pytest.raises(framekiln.Error, match="not the expected bundle"):
        framekiln.load(manifest.parent, expect=document["checksum"])


def test_a_file_replaced_after_its_check_is_checked_again(text_bundle, tmp_path, monkeypatch):
    """As when a build replaces the folder while its weights are being hashed."""
    monkeypatch.setattr(bundles, "_HASHED_AT_LOAD", 0)
    weights = shutil.copytree(text_bundle, tmp_path / "b") / bundles.WEIGHTS
    opened = Bundle.open(weights.parent, digest_of(text_bundle))
    (tmp_path / "new").write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    (tmp_path / "new").replace(weights)
    with pytest.raises(framekiln.Error, match="checksum"):
        opened.file(bundles.WEIGHTS, quick=True)


def test_ray_serve(text_bundle, nothing_loads):
    from framekiln.runtime.server import ray

    with pytest.raises(framekiln.Error, match="is empty"):
        ray.application({"bundle": str(text_bundle), "expect": None})
    with pytest.raises(framekiln.Error, match="not the expected bundle"):
        ray._Speech({"bundle": str(text_bundle), "expect": DIGEST})
