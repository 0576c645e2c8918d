"""Languages: their codes and English names, and a guess at a text's."""

import re
from functools import cache

from .scripts import language_by_script

_LOCALE = re.compile(r"([a-z]{2,3})(?:[-_][a-z]{4})?(?:[-_](?:[a-z]{2}|\d{3}))?")  # a code, a script and a region
_EVERYDAY = {"cmn": "zh", "malay": "ms", "mandarin": "zh", "swahili": "sw"}
# The commonest, which spare loading ISO 639, and those for which it has a longer name.
_NAMES = {"en": "English", "zh": "Chinese", "yue": "Cantonese", "el": "Greek"}
_EVERYDAY |= {word: code for code, name in _NAMES.items() for word in (code, name.lower())}
# Common words of English, and of the other languages in its script that are not also English words.
_ENGLISH = re.compile(
    r"\b(?:the|and|of|to|is|was|were|it|that|you|for|with|are|have|has|this|at|from|by|be|she|we|they|will|not)\b"
)
_FOREIGN = re.compile(
    r"\b(?:(?:de|del|di|du|la|von)(?! [A-Z])|le|les"
    r"|el|los|las|un|una|une|uno|que|qui|est|sont|et|il|elle|je|nous|vous|des|au|ans|pour|avec|dans"
    r"|es|en|por|para|con|tengo|tiene|hay|años|der|das|und|ist|sind|ich|wir|sie|ein|eine|nicht|mit|zu|habe"
    r"|kostet|uhr|che|sono|anni|gli|um|uma|não|são|em|tem|het|een|niet|och|att|är|og|ikke|jest|się|nie|bir|ve|yang"
    r"|dan|ini|và|là|có)\b|[ßąęłşğươđ¿¡]|\b[jlcd]['’](?=[aeiouéh])"
)


def language_code(language: str | None) -> str | None:
    """The shortest ISO 639 code for a code, a locale or an English name, if it is one."""
    if language is None:
        return None
    typed = language.strip()
    name = typed.lower()
    if name in _EVERYDAY:
        return _EVERYDAY[name]
    codes, names = _languages()
    if name not in names and (locale := _LOCALE.fullmatch(name)):
        name = locale[1]
    # A few names are also codes of other languages, such as Ewe and Ga. A name has one capital. En and Ko are rare.
    named = typed.istitle() and len(typed) == len(name) and name not in ("en", "ko")
    first, second = (names, codes) if named else (codes, names)
    return _EVERYDAY.get(name) or first.get(name) or second.get(name)


def language_name(language: str) -> str:
    """The English name for a code or a locale, or in its usual case. Anything else is as it was given."""
    code = language_code(language)
    if code is None or code in _NAMES:
        return _NAMES.get(code or "", language)

    import pycountry

    entry = pycountry.languages.get(**{"alpha_2" if len(code) == 2 else "alpha_3": code})
    return entry.name.partition(" (")[0]


def guess_language(text: str) -> str | None:
    """By its script, or in Latin `en` or `und` by its common words. None if nothing tells."""
    by_script = language_by_script(text)
    lower = text.lower()
    english = len(_ENGLISH.findall(lower))
    if by_script is not None:
        latin = sum(character.isascii() and character.isalpha() for character in text)
        mostly_latin = latin > 3 * sum(not character.isascii() and character.isalpha() for character in text)
        if not (english and mostly_latin):
            return by_script
    foreign = len(_FOREIGN.findall(text[:1].lower() + text[1:]))  # names do not count: Los Angeles, Rio de Janeiro
    if english == foreign == 0:
        return None
    return "en" if english >= foreign else "und"


@cache
def _languages() -> tuple[dict[str, str], dict[str, str]]:
    import pycountry

    codes = {}
    names = {}
    for entry in pycountry.languages:
        short = getattr(entry, "alpha_2", entry.alpha_3)
        codes[short] = codes[entry.alpha_3] = names[entry.name.lower()] = short
    return codes, names
