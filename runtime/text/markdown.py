"""Markdown as the plain blocks that a person would read out."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from .chunks import Boundary
from .sentences import Passage

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

_MARKUP = re.compile(r"[*_`~#>|\\<\n\r]|\]\(|&#?\w+;|\A\s*(?:[-+]|\d+[.)])\s")
_FRONT_MATTER = re.compile(r"\A---[ \t]*\n(?:[\w-]+:.*\n(?:[ \t-]+\S.*\n)*){1,100}(?:---|\.\.\.)[ \t]*\n")
_COMMENT = re.compile(r"<!--(?:(?!<!--).){0,2000}?-->", re.DOTALL)
_HTML = re.compile(
    r"</?(?:(br|hr|p|div|li|tr|h[1-6])|a|b|i|u|em|strong|su[bp]|span|img|code|kbd|details|summary|center|[uo]l|table|t[dh])"
    r"(?:\s[^<>]{0,500})?/?>",
    re.IGNORECASE,
)
_DEFINITION = re.compile(r"^\[[^\[\]\n]{1,100}\]: *\S+.*", re.MULTILINE)
_ADDRESS = re.compile(r"\w[.:/]/*\w|^[#/.]")
_BLANK_LINE = re.compile(r"\n[ \t]*\n(?=\S)")
_FENCE = re.compile(r"^[ \t]*(?:```|~~~)", re.MULTILINE)
_CHECKBOX_OR_FOOTNOTE = re.compile(r"\A\[[ xX]\] |\[\^\w{1,20}\]:?")
_TERMINAL_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}m")
_TIMES = re.compile(r"(?<=\d)\*(?=\d)")  # or 2*3*4 would be 234, with the 3 in italics
_SECTION = 20_000  # characters parsed at a time, since their tokens take many times their memory


def plain_blocks(text: str) -> Iterator[Passage]:
    """Its headings, paragraphs, list items, rows of tables and lines of code. A link is its text."""
    text = _TIMES.sub("×", _TERMINAL_COLOUR.sub("", text))
    if not _MARKUP.search(text):
        yield Passage(text, Boundary.PARAGRAPH)
        return
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    text = _COMMENT.sub("", _FRONT_MATTER.sub("", text))
    links: dict[str, Any] = {}
    _parser().parse("\n\n".join(_DEFINITION.findall(text)), links)  # a link may be defined in a later section
    for section in _sections(text):
        yield from _blocks(_parser().parse(section, links))


@cache
def _parser() -> "MarkdownIt":
    """Indented prose is no code, angle brackets may be a model's tags, and `[S1]: Hello.` defines no link."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt("js-default").disable("code")
    vars(parser)["validateLink"] = lambda address: bool(_ADDRESS.search(address))
    return parser


def _sections(text: str) -> Iterator[str]:
    start = 0
    counted = 0
    fences = 0
    for blank in _BLANK_LINE.finditer(text):
        fences += len(_FENCE.findall(text, counted, blank.end()))
        counted = blank.end()
        if counted - start > _SECTION and (fences % 2 == 0 or counted - start > 10 * _SECTION):
            yield text[start:counted]
            start = counted
    yield text[start:]


def _blocks(tokens: Sequence["Token"]) -> Iterator[Passage]:
    items = 0  # that are open
    number = ""
    cells: list[str] = []
    for index, token in enumerate(tokens):
        match token.type:
            case "list_item_open":
                items += 1
                number = f"{token.info}. " if token.info else ""
            case "list_item_close":
                items -= 1
                if number:  # an answer such as "42."
                    yield Passage(number.strip(), Boundary.ITEM)
                number = ""
            case "fence":
                yield from (Passage(line, Boundary.ITEM) for line in token.content.split("\n") if line.strip())
            case "tr_close":
                yield Passage(", ".join(filter(None, cells)), Boundary.ITEM)
                cells = []
            case "inline" if tokens[index - 1].type in ("th_open", "td_open"):
                cells.append(_words(token))
            case "inline":
                boundary = Boundary.ITEM if items else Boundary.PARAGRAPH
                heading = tokens[index - 1].type == "heading_open"
                yield Passage(number + _words(token), Boundary.HEADING if heading else boundary)
                number = ""


def _words(inline: "Token") -> str:
    parts = []
    for token in inline.children or ():
        if token.type in ("softbreak", "hardbreak"):
            parts.append("\n")
        else:
            parts.append(_words(token) if token.type == "image" else token.content)
    text = _HTML.sub(lambda tag: "\n\n" if tag[1] else "", "".join(parts))
    return _CHECKBOX_OR_FOOTNOTE.sub("", text).strip()
