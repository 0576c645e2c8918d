"""The voices that a server knows by name."""

import errno
import logging
import re
import threading
import unicodedata
from functools import lru_cache, partial
from pathlib import Path

from ...artifacts.errors import Error, unknown
from ..families.speech import keeps_speaker
from ..model import Model
from ..voice import Voice, is_saved_voice
from .errors import RefusalError
from .voice_folder import SAVED, read_clips

DEFAULT = "default"
# The names that clients of OpenAI and of Cartesia come with. They mean the default, unless a voice has the name.
_ALIAS = re.compile(
    rf"{DEFAULT}|alloy|ash|ballad|cedar|coral|echo|fable|marin|nova|onyx|sage|shimmer|verse"
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)
_NAME = re.compile(r"\w[\w .\u200c\u200d-]*")
_LONGEST_NAME = 50
_MOST = 1024
_SAMPLE = "Hello there, it is good to hear from you this morning."
_SAMPLE_FRAMES = 64  # about 5 s
DESCRIBING = ("instruction", "speaker", "conditioning")  # the settings that say who speaks, where no clip does


class Voices:
    """With a folder, its clips are encoded at the start, and uploads are saved there for all servers that share it.

    Any thread may call it, and any call may wait for the disk.
    """

    def __init__(self, model: Model, folder: Path | None) -> None:
        self._folder = folder
        self._voices = {} if folder is None else read_clips(model, folder)
        self._speakers = {name.casefold(): name for name in model.manifest.plan.decoder.speakers}
        self._changing = threading.Lock()
        self._load = lru_cache(_MOST)(_load)
        self.own = lru_cache(64)(partial(_own_voice, model))
        if DEFAULT not in self.names():
            self.own(*[None] * len(DESCRIBING))  # now, so that no request waits for it

    def names(self) -> list[str]:
        saved = (path.stem for path in self._folder.glob(f"*{SAVED}")) if self._folder else ()
        return sorted({*self._voices, *self._speakers.values(), *filter(_is_name, saved)})

    def speaker(self, name: str | None) -> str | None:
        """The model's own speaker of this name, unless a voice has it."""
        speaker = self._speakers.get((name or "").casefold())
        return speaker if speaker and name and not self._find(name) else None

    def get(self, name: str | None) -> Voice | None:
        """None for a speaker, and for the default if no voice is called that."""
        voice = self._find(name or DEFAULT)
        if voice or name is None or name in ("", DEFAULT) or name.casefold() in self._speakers:
            return voice
        if not _ALIAS.fullmatch(name):
            raise RefusalError(400, str(unknown("voice", name[:_LONGEST_NAME], {DEFAULT, *self.names()})), "voice")
        return self._find(DEFAULT)

    def check_new(self, name: str) -> None:
        if not _is_name(name):
            rule = f"A voice's name has 1 to {_LONGEST_NAME} letters, digits, spaces, dots, dashes and underscores."
            raise RefusalError(400, rule, "name")
        names = self.names()
        if _composed(name) in map(_composed, names):
            raise RefusalError(409, f"There is a voice called {name!r} already. Delete it, or choose another name.")
        if len(names) >= _MOST:
            raise Error(f"This server has its {_MOST} voices. Delete one first.")

    def add(self, name: str, voice: Voice) -> None:
        with self._changing:
            self.check_new(name)
            if self._folder is None:
                self._voices = self._voices | {_composed(name): voice}
                return
            try:
                voice.save(self._folder / f"{_composed(name)}{SAVED}")
            except Error as error:
                raise _disk_failure(error.__cause__ or error) from error

    def remove(self, name: str) -> None:
        with self._changing:
            path = self._saved(name)
            if path and is_saved_voice(path):
                try:
                    path.unlink(missing_ok=True)
                except OSError as error:
                    raise _disk_failure(error) from error
            elif self._folder is None and _composed(name) in self._voices:
                self._voices = {other: voice for other, voice in self._voices.items() if other != _composed(name)}
            else:
                raise RefusalError(404, f"No voice called {name[:_LONGEST_NAME]!r} was uploaded.")

    def _find(self, name: str) -> Voice | None:
        path = self._saved(name)
        if path is None:
            return self._voices.get(_composed(name))
        try:
            status = path.stat()
            return self._load(path, status.st_ino, status.st_mtime_ns, status.st_size)
        except (Error, OSError) as error:  # whose message has the server's path
            cure = "Remove its file from the server, and upload it again."
            raise Error(f"The voice {name!r} is damaged. {cure}") from error

    def _saved(self, name: str) -> Path | None:
        """The file of an upload. Its accents may be decomposed, as some systems write them."""
        if self._folder is None or not _is_name(name):
            return None
        spellings = dict.fromkeys((name, _composed(name), unicodedata.normalize("NFD", name)))
        files = (f"{spelling}{SAVED}" for spelling in spellings)
        paths = (self._folder / file for file in files if len(file.encode()) <= 255)
        return next(filter(Path.is_file, paths), None)


def _load(path: Path, *version: int) -> Voice:
    """`version` is for the cache: it changes when any server replaces the file."""
    return Voice.load(path)


def _own_voice(model: Model, *description: object) -> Voice | None:
    """A voice of the model's choosing, the same on every start: its saying of one sentence, to be cloned.

    A model that keeps its speaker by itself needs none.
    """
    plan = model.manifest.plan
    decoder = plan.decoder
    if keeps_speaker(plan):
        return None
    with_words = bool(decoder.masked or (plan.prompt and plan.prompt.cloning == "turns"))
    settings = {name: value for name, value in zip(DESCRIBING, description, strict=False) if value}
    if with_words and not decoder.masked:  # the sentence must be whole
        settings |= {"min_frames": 1, "max_frames": max(1, min(2 * _SAMPLE_FRAMES, decoder.context // 8))}
    elif not with_words:
        most = max(1, min(_SAMPLE_FRAMES, decoder.context // 8))
        settings |= {"min_frames": (most + 1) // 2, "max_frames": most}
    codes = model.generate(_SAMPLE, seed=0, n=None, **settings).codes
    assert codes is not None
    return Voice(codes, _SAMPLE if with_words else None)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _is_name(name: str) -> bool:
    """Python's idea of a letter leaves out the vowel signs of Hindi and Thai, and any accent that stands apart."""
    composed = _composed(name)
    letters = "".join(character for character in composed if not unicodedata.category(character).startswith("M"))
    return min(len(name), len(composed)) <= _LONGEST_NAME and bool(_NAME.fullmatch(letters))


def _disk_failure(cause: BaseException) -> RefusalError:
    """The log gets the path, and the client does not."""
    logging.getLogger("framekiln").error("Cannot change the folder of voices: %s", cause)
    if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RefusalError(507, "The server has no room for this voice. Delete one, or have its operator free space.")
    return RefusalError(500, "The server cannot change its folder of voices. Have its operator look at the log.")
