"""The language and the voice description of an OmniVoice prompt, in the words that the model was trained on."""

import re
import warnings

from ....artifacts.errors import Error, unknown
from ...text.languages import language_code
from .text import HAN

_ACCENTS = "american australian british canadian chinese indian japanese korean portuguese russian"
_DIALECTS = "东北 云南 四川 宁夏 桂林 河南 济南 甘肃 石家庄 贵州 陕西 青岛"
# Each group's items, in English and in Chinese. An accent has no Chinese, and a dialect no English.
_GROUPS: dict[str, list[tuple[str, str]]] = {
    "gender": [("male", "男"), ("female", "女")],
    "age": [
        ("child", "儿童"),
        ("teenager", "少年"),
        ("young adult", "青年"),
        ("middle-aged", "中年"),
        ("elderly", "老年"),
    ],
    "pitch": [
        (f"{english} pitch", f"{chinese}音调")
        for english, chinese in (
            ("very low", "极低"),
            ("low", "低"),
            ("moderate", "中"),
            ("high", "高"),
            ("very high", "极高"),
        )
    ],
    "whisper": [("whisper", "耳语")],
    "accent": [(f"{name} accent", "") for name in _ACCENTS.split()],
    "dialect": [("", f"{name}话") for name in _DIALECTS.split()],
}
_ITEMS = {word: (group, words) for group, items in _GROUPS.items() for words in items for word in words if word}
# Everyday names and codes that ISO 639 spells otherwise, or gives to several languages of which the model knows one.
_EVERYDAY = {
    "ar": "arb",
    "arabic": "arb",
    "bodo": "brx",
    "dhivehi": "dv",
    "dogri": "dgo",
    "iron ossetic": "os",
    "kamba": "kam",
    "konkani": "knn",
    "luo": "luo",
    "ne": "npi",
    "nepali": "npi",
    "occitan": "oc",
    "or": "ory",
    "punjabi": "pa",
}


def language_id(language: str | None) -> str | None:
    """The model's id for a code, a locale or an English name. Anything else is None, with a warning."""
    if language is None or (name := language.strip().lower()) in ("", "none"):
        return None
    code = language_code(language)
    found = _EVERYDAY.get(name) or _EVERYDAY.get(code or "", code)
    if found is None:
        cure = "Give a name like English, or a code like en."
        warnings.warn(f"Unknown language {language[:50]!r}: the model will go by the text. {cure}", stacklevel=2)
    return found


def description(instruction: str | None, text: str) -> str | None:
    """Items such as `female, low pitch`, checked and put into the language that suits them and the text."""
    chosen: dict[str, tuple[str, str]] = {}
    for item in filter(None, (part.strip().lower() for part in re.split("[,，]", instruction or ""))):
        if item not in _ITEMS:
            raise unknown("item of a voice description:", item[:50], _ITEMS)
        group, words = _ITEMS[item]
        if group in chosen:
            raise Error(f"The instruction gives the {group} twice, the second time as {item!r}. Give one.")
        chosen[group] = words
    if "accent" in chosen and "dialect" in chosen:
        raise Error("An accent is for English and a dialect for Chinese. Give one of them.")
    chinese = "dialect" in chosen or ("accent" not in chosen and bool(HAN.search(text)))
    return ("，" if chinese else ", ").join(words[chinese] for words in chosen.values()) or None
