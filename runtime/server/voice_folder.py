"""The clips in a `--voices` folder. What cannot be offered is passed over with a note, and stops nothing."""

import logging
import unicodedata
from pathlib import Path

from ...artifacts.errors import Error
from ..model import Model
from ..text.files import read_text_file
from ..voice import Voice

SAVED = ".voice"
_TRANSCRIPT = ".txt"
_LOSSLESS = (".wav", ".flac")  # of clips with one name, these go first


def read_clips(model: Model, folder: Path) -> dict[str, Voice]:
    try:
        files = sorted(path for path in folder.iterdir() if not path.is_dir() and path.suffix != SAVED)
    except OSError as error:
        raise Error(f"{folder} is not a folder that can be read. Create it, or leave out --voices.") from error
    transcripts = {_name_of(path): path for path in files if path.suffix.lower() == _TRANSCRIPT}
    clips = [path for path in files if path.suffix.lower() != _TRANSCRIPT]
    voices: dict[str, Voice] = {}
    for path in sorted(clips, key=lambda path: path.suffix.lower() not in _LOSSLESS):
        name = _name_of(path)
        try:
            if name.startswith("."):
                raise Error("It is a hidden file.")
            if any(unicodedata.category(character) == "Cs" for character in name):
                raise Error("Its name is not UTF-8. Rename it.")
            if name in voices:
                raise Error(f"Another clip is the voice {name!r}. Rename one of them.")
            transcript = read_text_file(transcripts[name]).strip() if name in transcripts else ""
            voice = model.encode_voice(path, transcript or None)
            model.check_settings(audio=True, voice=voice)
            voices[name] = voice
        except Error as error:
            logging.getLogger("framekiln").warning("Skipping %r in the folder of voices. %s", path.name, error)
    return voices


def _name_of(path: Path) -> str:
    return unicodedata.normalize("NFC", path.stem)
