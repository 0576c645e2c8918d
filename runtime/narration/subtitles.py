"""Sentences and their times as SubRip or WebVTT."""

import html
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ...artifacts.atomic import new_file
from ...artifacts.errors import unknown
from ..segments import Segment

_ENDINGS = (".srt", ".vtt")
# SubRip has no escapes. An invisible word joiner keeps players from taking these for tags or times.
_SRT_MARKUP = re.compile(r"<(?=[/\w])|\{(?=[\\\w])|--(?=>)")


def subtitle_format(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _ENDINGS:
        raise unknown("subtitle file ending", suffix, _ENDINGS)
    return suffix


def write_subtitles(path: str | os.PathLike[str], segments: Iterable[Segment]) -> None:
    """A cue for each sentence."""
    web = subtitle_format(path) == ".vtt"
    with new_file(path) as draft, draft.open("w", encoding="utf-8", newline="\n") as file:
        if web:
            file.write("WEBVTT\n\n")
        for number, segment in enumerate(segments, start=1):
            times = f"{timestamp(segment.start)} --> {timestamp(segment.end)}"
            if web:
                file.write(f"{times}\n{html.escape(segment.text, quote=False)}\n\n")
            else:
                text = _SRT_MARKUP.sub("\\g<0>\N{WORD JOINER}", segment.text)
                file.write(f"{number}\n{times.replace('.', ',')}\n{text}\n\n")


def timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
