"""The voices that a server knows by name."""

import re
from functools import lru_cache
from pathlib import Path

from ...artifacts.errors import Error, unknown
from ..model import Model
from ..voice import Voice, is_saved_voice
from .requests import RefusalError

# Clients that allow only OpenAI's names get the voice called `default`, or else the model's own choice.
ALIASES = (
    "alloy",
    "ash",
    "ballad",
    "cedar",
    "coral",
    "echo",
    "fable",
    "marin",
    "nova",
    "onyx",
    "sage",
    "shimmer",
    "verse",
)
DEFAULT = "default"
_NAME = re.compile(r"\w[\w .-]{0,49}")
_CLIPS = (".wav", ".flac", ".mp3", ".ogg")
_SAVED = ".voice"
_MOST = 1024


class Voices:
    """With a folder, its clips are encoded at the start, and uploads are saved there for all servers that share it."""

    def __init__(self, model: Model, folder: Path | None) -> None:
        self._folder = folder
        self._voices = dict[str, Voice]()
        if folder is not None and not folder.is_dir():
            raise Error(f"{folder} is not a folder. Create it, or leave out --voices.")
        for path in sorted(folder.iterdir()) if folder else ():
            if path.suffix.lower() in _CLIPS:
                try:
                    words = path.with_suffix(".txt")
                    transcript = words.read_text("utf-8-sig").strip() if words.is_file() else None
                    self._voices[path.stem] = model.encode_voice(path, transcript)
                    model.check_settings(audio=True, voice=self._voices[path.stem])
                except (Error, OSError, UnicodeError) as error:
                    raise Error(f"Cannot offer {path}, with any UTF-8 transcript beside it: {error}") from error

    def names(self) -> list[str]:
        saved = (path.stem for path in self._folder.glob(f"*{_SAVED}")) if self._folder else ()
        return sorted({*self._voices, *filter(_NAME.fullmatch, saved)})

    def get(self, name: str | None) -> Voice | None:
        voice = self._find(name or DEFAULT)
        if voice:
            return voice
        if name and name not in (DEFAULT, *ALIASES):
            raise unknown("voice", name[:50], {DEFAULT, *self.names()})
        return self._find(DEFAULT)

    def add(self, name: str, voice: Voice) -> None:
        if not _NAME.fullmatch(name):
            raise Error("A voice's name has 1 to 50 letters, digits, spaces, dots, dashes and underscores.")
        if name in (names := self.names()):
            raise RefusalError(409, f"There is a voice called {name!r} already. Delete it, or choose another name.")
        if len(names) >= _MOST:
            raise Error(f"This server has its {_MOST} voices. Delete one first.")
        path = self._saved(name)
        if path:
            voice.save(path)
        else:
            self._voices[name] = voice

    def remove(self, name: str) -> None:
        path = self._saved(name)
        if path and is_saved_voice(path):
            path.unlink(missing_ok=True)
        elif self._folder is not None or self._voices.pop(name, None) is None:
            raise RefusalError(404, f"No voice called {name[:50]!r} was uploaded.")

    def _find(self, name: str) -> Voice | None:
        path = self._saved(name)
        try:
            return _loaded(path, _version(path)) if path and path.is_file() else self._voices.get(name)
        except Error as error:  # whose message has the server's path
            raise Error(
                f"The voice {name!r} is damaged. Remove its file from the server, and upload it again."
            ) from error

    def _saved(self, name: str) -> Path | None:
        return self._folder / f"{name}{_SAVED}" if self._folder and _NAME.fullmatch(name) else None


def _version(path: Path) -> tuple[int, ...]:
    """What changes when another server replaces the file."""
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


@lru_cache(_MOST)
def _loaded(path: Path, version: tuple[int, ...]) -> Voice:
    return Voice.load(path)
