"""`normalize="auto"`: a sentence as a person would read it out, as far as its model needs that."""

import re
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import regex

from .cuts import CLOSERS
from .english import ADDRESS, spell_address, spell_english
from .languages import guess_language
from .scripts import UNSPACED, is_speakable, unwrapped
from .tags import TAG

_EMOJI = regex.compile(
    r"(?:[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}][\u200d\U000e0020-\U000e007f]*+)++"
    r"|(?<!\S)[:;]-?[()DP](?!\w)"
)
_INVISIBLE = regex.compile(r"[\p{Cc}\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\ufe0e\ufe0f\u20e3](?<!\s)")
# What is left of markdown whose other half was in another sentence of a stream, and bullets.
_STRAY_MARKUP = regex.compile(r"(?<!\d ?)\*++|\*++(?! ?\d)|`++|~~|(?<!\w)_++|(?<!_)_++(?!\w)|\A\s*+[•◦‣▪●○■·]")
_REPEATED_MARK = re.compile(r"([^\w\s])\1{3,}")
_BAR = re.compile(r"\|[-:| ]*")
_SPACE_BEFORE_MARK = re.compile(r" (?=[,.!?;:](?: |\Z))")
_SPARE_COMMA = re.compile(r"\A[, ]+|(?<=[,.!?])(?: ?,)+|,(?= ?[.!?])")
_UNMARKED_END = regex.compile(rf"(?r)(?<=[\p{{L}}\p{{N}}\p{{M}}%°])[,，、]?([{regex.escape(CLOSERS)}]*)\Z")
_ENDS_UNSPACED = re.compile(rf"[{UNSPACED}]\Z")
_FINAL_MARKS = {"zh": "。", "ja": "。", "hi": "।", "hy": "։"}
_CLAUSE_WITH_DIGITS = re.compile(r"[^，。！？；、“”\"\\{}]{1,100}(?:(?<=\d)\d{1,30})?")
# For a model that lacks these characters. A quotation mark becomes nothing, and any other symbol a space.
_PLAINER = {
    **dict.fromkeys("’ʼ‘", "'"),
    **dict.fromkeys(";:()—–―", ", "),
    **dict.fromkeys("‐‑−", "-"),
    **dict.fromkeys('"“”„«»', ""),
    **dict(zip("ßæÆœŒøØłŁđĐþÞðı", "ss ae Ae oe Oe o O l L d D th Th th i".split(), strict=True)),  # noqa: SIM905
}


class Needs(NamedTuple):
    """What a family asks of the normaliser, beyond taking out what is not to be read."""

    numbers: bool  # whether to spell out numbers, dates, money, addresses and abbreviations
    knows: Callable[[str], bool]  # whether its tokenizer has a character


class Normalizer:
    """For the sentences of `text`. `language` is an ISO 639 code; without one, it is guessed."""

    def __init__(self, needs: Needs, language: str | None, text: str) -> None:
        self._needs = needs
        self._usual = language or guess_language(text[:2000]) or "en"
        if self._usual == "und" and not language and not needs.knows("7"):  # a wrong guess would leave it mute
            self._usual = "en"

    def sentence(self, written: str, *, ends: bool) -> str:
        """If it `ends` there, it gets the final mark that it may lack."""
        text = unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", unwrapped(written)).split()))
        language = self._language_of(TAG.sub(" ", text))
        parts = []
        start = 0
        for tag in TAG.finditer(text):
            parts += [self._words(text[start : tag.start()], language), tag[0]]
            start = tag.end()
        parts.append(self._words(text[start:], language))
        text = _SPARE_COMMA.sub("", _SPACE_BEFORE_MARK.sub("", " ".join("".join(parts).split())))
        ends_in_tag = start and not is_speakable(parts[-1])
        if ends and not ends_in_tag:
            mark = _FINAL_MARKS.get(language, "" if _ENDS_UNSPACED.search(text) else ".")  # Thai has none
            text = _UNMARKED_END.sub(rf"\1{mark}", text, count=1)
        return text

    def _language_of(self, text: str) -> str:
        """A sentence has the text's language unless its script says otherwise. Japanese may have Han alone."""
        guessed = guess_language(text)
        if guessed is None or (guessed == "zh" and self._usual == "ja"):
            return self._usual
        in_latin = guessed in ("en", "und")
        return self._usual if in_latin and self._usual not in ("zh", "ja") else guessed

    def _words(self, text: str, language: str) -> str:
        text = _BAR.sub(", ", _STRAY_MARKUP.sub("", _EMOJI.sub(" ", text)))
        text = _REPEATED_MARK.sub(r"\1\1\1", text)
        if self._needs.numbers and language == "en":
            text = spell_english(text)
        elif self._needs.numbers and language in ("zh", "ja"):
            text = ADDRESS.sub(lambda address: spell_address(address[0], "点" if language == "zh" else "ドット"), text)
            text = _CLAUSE_WITH_DIGITS.sub(lambda clause: _spell_cjk(clause[0], language), text)
        unknown = [character for character in set(text) if not self._needs.knows(character)]
        if unknown:
            text = text.translate({ord(character): self._plainer(character) for character in unknown})
        return text

    def _plainer(self, character: str) -> str:
        """A letter that has no plainer form stays, so that no word vanishes."""
        decomposed = _PLAINER.get(character, unicodedata.normalize("NFKD", character))
        plain = "".join(part for part in decomposed if not unicodedata.combining(part))
        if all(map(self._needs.knows, plain)):
            return plain
        return character if character.isalnum() else " "


def _spell_cjk(clause: str, language: str) -> str:
    """By WeTextProcessing's rules, which are given a clause at a time since their work grows faster than its length."""
    if not any(map(str.isdecimal, clause)):
        return clause
    words = clause.strip()
    try:
        return clause.replace(words, _wetext().normalize(words, lang=language))
    except (AssertionError, RuntimeError):  # its rules have no reading, so the model gets the digits
        return clause


@cache
def _wetext() -> Any:
    import wetext

    return wetext.Normalizer(operator="tn")
