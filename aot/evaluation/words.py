"""Text as the words that are compared, and the edits between two such lists. Needs the `eval` extra."""

import unicodedata
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import NamedTuple

import jiwer
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from .results import Span

_UNSPACED = frozenset({"bo", "ja", "km", "lo", "my", "th", "yue", "zh"})  # written with no spaces between words
# Whisper's normaliser drops what is in parentheses, which a voice reads out, and knows only the straight apostrophe.
_AS_SPOKEN = str.maketrans("()’", "  '")


class Edits(NamedTuple):
    """What it takes to turn a text into what was heard."""

    words: int
    word_errors: int
    characters: int
    character_errors: int
    alignment: list[Span]


class Normaliser:
    """Takes out what cannot be heard: case, punctuation, tags such as [laughter], and in English ways of spelling.

    Where a language has no spaces, each character counts as a word.
    """

    def __init__(self, language: str, spellings: Mapping[str, str] | None = None) -> None:
        self.spaced = language not in _UNSPACED
        self._normalise: Callable[[str], str]
        if language == "en":
            self._normalise = EnglishTextNormalizer(spellings or {})
        else:  # Whisper's own for other languages cuts words apart at their vowel signs
            dashes = jiwer.SubstituteRegexes({"[-‐–—/]": " "})
            steps = [jiwer.ToLowerCase(), jiwer.RemoveKaldiNonWords(), dashes, jiwer.RemovePunctuation()]
            self._normalise = jiwer.Compose(steps)

    def words(self, text: str) -> list[str]:
        plain = self._normalise(unicodedata.normalize("NFKC", text).translate(_AS_SPOKEN))
        words = [word for word in plain.split() if any(character.isalnum() for character in word)]
        return words if self.spaced else list("".join(words))

    def edits(self, text: str, heard: str) -> Edits:
        written = self.words(text)
        found = self.words(heard)
        join = " ".join if self.spaced else "".join
        by_word = jiwer.process_words(" ".join(written), " ".join(found))
        by_character = jiwer.process_characters(join(written), join(found))
        alignment = []
        for right, run in groupby(by_word.alignments[0], key=lambda chunk: chunk.type == "equal"):
            chunks = list(run)
            in_text = written[chunks[0].ref_start_idx : chunks[-1].ref_end_idx]
            in_speech = found[chunks[0].hyp_start_idx : chunks[-1].hyp_end_idx]
            alignment.append(Span("equal" if right else "misheard", join(in_text), join(in_speech)))
        return Edits(len(written), _errors(by_word), len(join(written)), _errors(by_character), alignment)

    def count(self, normalised: str) -> int:
        """The words in one side of a `Span`."""
        return len(normalised.split()) if self.spaced else len(normalised)


def _errors(output: jiwer.WordOutput | jiwer.CharacterOutput) -> int:
    return output.substitutions + output.deletions + output.insertions
