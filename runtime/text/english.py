"""English numbers, dates, times, money, units, addresses and abbreviations, in words.

num2words has the words. WeTextProcessing's English rules are not used: they read $1,200.99 as "thousand two hundred
point nine nine dollars", and "the 1990s" as so many seconds.
"""

import re
from collections.abc import Callable
from functools import cache

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_MONTH = "|".join([*_MONTHS, r"(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\b\.?"])
_DAY = r"(3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?"
_YEAR = r"(?:1[1-9]|20)\d\d"
_START = r"(?<![\d.,])"
_END = r"(?!\d|[.,:]\d)"
_NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
_WHOLE_NUMBER = rf"(?<!\d){_NUMBER}"
_DASH = r"(?:[-–]| – )"
_MOST_DIGITS = 15  # a longer number is read digit by digit

# A unit and its plural, and the same for its hundredth.
_CURRENCIES = {
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "¥": ("yen", "yen"),
    "₩": ("won", "won"),
    "¢": ("cent", "cents"),
}
_CURRENCIES |= {
    code: _CURRENCIES[sign] for code, sign in zip(["USD", "EUR", "GBP", "INR", "JPY"], "$€£₹¥", strict=True)
}
_CURRENCY = "|".join(map(re.escape, _CURRENCIES))
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion", "tn": "trillion"}
_SCALE = r"(?: ?((?:thousand|[mb]illion|trillion|bn|tn)\b|(?<! )[kKmMbBT]\b))?"
# A | stands where a plural has its s.
_UNITS = {
    "%": "percent", "°C": "degree| Celsius", "°F": "degree| Fahrenheit", "℃": "degree| Celsius", "°": "degree|",
    "km/h": "kilometer| per hour", "kph": "kilometer| per hour", "mph": "mile| per hour", "m/s": "meter| per second",
    "km²": "square kilometer|", "m²": "square meter|", "km": "kilometer|", "cm": "centimeter|", "mm": "millimeter|",
    "m": "meter|", "mi": "mile|", "ft": "feet", "kg": "kilogram|", "mg": "milligram|", "g": "gram|", "lb": "pound|",
    "lbs": "pound|", "oz": "ounce|", "ml": "milliliter|", "mL": "milliliter|", "L": "liter|", "tsp": "teaspoon|",
    "tbsp": "tablespoon|", "ms": "millisecond|", "sec": "second|", "min": "minute|", "mins": "minute|", "h": "hour|",
    "hr": "hour|", "hrs": "hour|", "kB": "kilobyte|", "KB": "kilobyte|", "MB": "megabyte|", "GB": "gigabyte|",
    "TB": "terabyte|", "Hz": "hertz", "kHz": "kilohertz", "MHz": "megahertz", "GHz": "gigahertz", "kW": "kilowatt|",
    "kWh": "kilowatt hour|", "dB": "decibel|", "x": "times", "k": "thousand",
}  # fmt: skip
_UNIT = "|".join(map(re.escape, sorted(_UNITS, key=len, reverse=True)))
_ABBREVIATIONS = {
    "Mr": "Mister", "Mrs": "Missus", "Ms": "Miz", "Prof": "Professor", "Capt": "Captain", "Lt": "Lieutenant",
    "Sgt": "Sergeant", "Gov": "Governor", "Sen": "Senator", "Rev": "Reverend", "Jr": "Junior", "Sr": "Senior",
    "Mt": "Mount", "Ave": "Avenue", "Blvd": "Boulevard", "Rd": "Road", "Dept": "Department", "Inc": "Incorporated",
    "Ltd": "Limited", "Corp": "Corporation", "e.g": "for example", "E.g": "For example", "i.e": "that is",
    "I.e": "That is", "etc": "et cetera", "vs": "versus", "approx": "approximately",
}  # fmt: skip
_BEFORE_NUMBERS = {"no": "number", "fig": "figure", "vol": "volume", "ch": "chapter", "p": "page", "pp": "pages"}
_PLACES_OR_TITLES = {"Dr": ("Drive", "Doctor"), "St": ("Street", "Saint")}
_SYMBOLS = {
    "&": "and", "+": "plus", "=": "equals", "×": "times", "*": "times", "÷": "divided by", "±": "plus or minus",
    "@": "at", "%": "percent", "§": "section", "≈": "about", "→": "to", "½": "one half", "¼": "one quarter",
    "¾": "three quarters", "⅓": "one third", "⅔": "two thirds",
}  # fmt: skip
_IN_ADDRESSES = {"@": "at", "/": "slash", "-": "dash", "_": "underscore", ":": "colon", "+": "plus", "=": "equals"}
_ROMAN = {"I": 1, "V": 5, "X": 10, "L": 50}
_COUNTED = re.compile(r" (?:people|men|women|children|feet|(?!was\b|is\b|has\b|as\b|its\b|his\b|this\b)[a-z]+s)\b")
_DATING = re.compile(r"\b(?:in|since|by|until|from|year|of)\s\Z", re.IGNORECASE)

_TOP_LEVEL = "com|org|net|edu|gov|io|ai|dev|app|co|uk|de|fr|cn|jp|info"
ADDRESS = re.compile(
    r"(?<![\w.+-])(?:[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"
    rf"|(?:https?://[\w-]|www\.\w|(?:[a-z0-9-]{{1,63}}\.){{1,5}}(?:{_TOP_LEVEL})\b(?!\.?\w))(?:[\w./:?=&%#~+-]*\w)?/?)",
    re.ASCII,
)


def spell_english(text: str) -> str:
    if "." in text or "/" in text:
        text = ADDRESS.sub(lambda address: _apart_digits(spell_address(address[0])), text)
    for pattern, spell in _rules(with_digits=any(map(str.isdecimal, text))):
        text = pattern.sub(spell, text)
    return text


def spell_address(address: str, dot: str = "dot") -> str:
    """An email or web address, without the part that nobody says."""
    address = re.sub(r"\A(?:https?://)?(?:www\.)?", "", address).rstrip("/")
    names = _IN_ADDRESSES | {".": dot}
    return " ".join(filter(None, (names.get(part, part * part.isalnum()) for part in re.split(r"([\W_])", address))))


def _apart_digits(text: str) -> str:
    return re.sub(r"\d+", lambda digits: f" {_number(digits[0]) if len(digits[0]) < 3 else _digits(digits[0])} ", text)


def _words(number: int | str, kind: str = "cardinal") -> str:
    from num2words import num2words

    return num2words(int(number), to=kind).replace(",", "")


def _digits(digits: str) -> str:
    return " ".join(_words(digit) for digit in digits if digit.isdecimal())


def _number(text: str) -> str:
    whole, _, decimals = text.replace(",", "").partition(".")
    by_digit = len(whole) > _MOST_DIGITS or (len(whole) > 1 and whole[0] == "0")
    words = _digits(whole) if by_digit or not whole else _words(whole)
    return f"{words} point {_digits(decimals)}".strip() if decimals else words


def _year(text: str) -> str:
    return _words(text, "year").replace("oh-", "oh ") if len(text) == 4 else _two_digits(text)


def _two_digits(text: str) -> str:
    return f"oh {_words(text)}" if text[0] == "0" else _words(text)


def _month(text: str) -> str:
    return next(month for month in _MONTHS if month.startswith(text[:3]))


def _date(year: str, month: str, day: str) -> str:
    return f"{_MONTHS[int(month) - 1]} {_words(day, 'ordinal')}, {_year(year)}"


def _numeric_date(found: re.Match[str]) -> str:
    """The month comes first, unless that cannot be or dots divide it."""
    first, mark, second, year = found.groups()
    month, day = (second, first) if int(first) > 12 or mark == "." else (first, second)
    return _date(year, month, day) if 1 <= int(month) <= 12 and 1 <= int(day) <= 31 else found[0]


def _month_first(found: re.Match[str]) -> str:
    month, day, until, year = found.groups()
    days = " to ".join(_words(own, "ordinal") for own in (day, until) if own)
    return f"{_month(month)} {days}" + (f", {_year(year)}" if year else "")


def _day_first(found: re.Match[str]) -> str:
    day, month, year = found.groups()
    return f"the {_words(day, 'ordinal')} of {_month(month)}" + (f" {_year(year)}" if year else "")


def _time(found: re.Match[str]) -> str:
    hour, minutes, seconds, half = found.group("hour", "minutes", "seconds", "half")
    if minutes is None and half is None:
        return found[0]
    words = [_words(hour)]
    if minutes not in (None, "00"):
        words.append(_two_digits(minutes))
    elif half is None:
        words.append("o'clock" if 1 <= int(hour) <= 12 else "hundred")
    if seconds not in (None, "00"):
        words.append(f"and {_words(seconds)} seconds")
    return " ".join([*words, f"{half.upper()} M"] if half else words)


def _money(sign: str, amount: str, scale: str | None) -> str:
    one, many, *hundredths = _CURRENCIES[sign]
    if scale:
        return f"{_number(amount)} {_SCALES.get(scale.lower(), scale)} {many}"
    whole, _, cents = amount.partition(".")
    if cents and (len(cents) > 2 or not hundredths):
        return f"{_number(amount)} {many}"
    parts = []
    if whole.strip("0") or not cents.strip("0"):
        parts.append(f"{_number(whole or '0')} {one if whole == '1' else many}")
    if cents.strip("0"):
        count = int(cents.ljust(2, "0"))
        parts.append(f"{_words(count)} {hundredths[count != 1]}")
    return " and ".join(parts)


def _price(found: re.Match[str]) -> str:
    sign, amount, until, scale = found.groups()
    words = f"{_number(amount)} to {_money(sign, until, scale)}" if until else _money(sign, amount, scale)
    if found.string[found.start() - 1 : found.start()].isalpha():
        return f" {words}"
    if re.search(r"(?<!\w)[Aa]n? \Z", found.string[max(0, found.start() - 4) : found.start()]):  # a $5 bill
        one, many, *_ = _CURRENCIES[sign]
        return words.replace(many, one) if re.match(r" [a-z]", found.string[found.end() : found.end() + 2]) else words
    return words


def _measure(found: re.Match[str]) -> str:
    amount, joint, unit = found.groups()
    single = amount == "1" or joint == "-"
    name = "foot" if single and unit == "ft" else _UNITS[unit].replace("|", "" if single else "s")
    return f"{_number(amount)} {name}"


def _fraction(found: re.Match[str]) -> str:
    whole, above, below = found.groups()
    if not 0 < int(above) < int(below):
        return found[0].replace("/", " ")  # 24/7, 50/50
    name = {2: "half", 4: "quarter"}.get(int(below)) or _words(below, "ordinal")
    part = f"{'a' if whole and above == '1' else _words(above)} {name}{'' if above == '1' else 's'}"
    return f"{_words(whole)} and {part}" if whole else part


def _decade(found: re.Match[str]) -> str:
    words = _year(found[1]) if len(found[1]) == 4 else _words(found[1])
    return f"{words[:-1]}ies" if words.endswith("y") else f"{words}s"


def _year_or_count(found: re.Match[str]) -> str:
    dated = _DATING.search(found.string, max(0, found.start() - 8), found.start())
    return found[0] if _COUNTED.match(found.string, found.end()) and not dated else _year(found[0])


def _roman(found: re.Match[str]) -> str:
    values = [_ROMAN[letter] for letter in found[2]]
    signed = (-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))
    return f"{found[1]} {_words(sum(signed))}"


def _place_or_title(found: re.Match[str]) -> str:
    """A title comes before a name, and a kind of street after one."""
    before = found.string[max(0, found.start() - 30) : found.start()]
    before_name = re.match(r" [A-Z]", found.string[found.end() : found.end() + 2])
    after_name = re.search(r"[a-z\d,] [A-Z\d]\w* \Z", before)
    place, title = _PLACES_OR_TITLES[found[1]]
    return title if before_name and not (after_name and found[1] == "St") else place if after_name else found[0]


def _plain_number(found: re.Match[str]) -> str:
    """Apart from any letters that it touches, as in MP3."""
    text = found.string
    before = " " if text[found.start() - 1 : found.start()].isalpha() else ""
    after = " " if text[found.end() : found.end() + 1].isalpha() else ""
    return before + _number(found[0]) + after


Spell = Callable[[re.Match[str]], str] | str


@cache
def _rules(*, with_digits: bool) -> list[tuple[re.Pattern[str], Spell]]:
    """In order: each takes what the ones before have left."""
    abbreviations = "|".join(map(re.escape, _ABBREVIATIONS))
    words: list[tuple[str, Spell]] = [
        (rf"(?<![\w.])({abbreviations})(?:\.|(?<=Mr|Ms|vs)(?= )|(?<=Mrs|etc)\b)", lambda m: _ABBREVIATIONS[m[1]]),
        (r"\b(Dr|St)\b\.?", _place_or_title),
        (r"\b(Chapter|CHAPTER|Part|PART|Book|BOOK|Volume|Act|War) (?!I [a-z])([IVXL]{1,7})\b", _roman),
    ]
    half = r"(?: ?(?P<half>[AaPp])(?:\.[Mm]\b\.?|[Mm]\b))?"
    numbers: list[tuple[str, Spell]] = [
        (r"\b(?i:(no|fig|vol|ch|pp?))\. ?(?=\d)", lambda m: f"{_BEFORE_NUMBERS[m[1].lower()]} "),
        (r"#(?=\d)", "number "),
        (r"~ ?(?=[\d$€£])", "about "),
        (r"(?<![\w)%.-])[-−](?=[$€£]?\.?\d)", "minus "),
        (rf"\b({_YEAR})[-/](0[1-9]|1[0-2])[-/](0[1-9]|[12]\d|3[01])(?:T|\b)", lambda m: f"{_date(*m.groups())} "),
        (rf"\b(\d\d?)([/.-])(\d\d?)\2({_YEAR}|(?<=/)\d\d)\b", _numeric_date),
        (rf"\b(?:[Tt]he )?{_START}{_DAY} (?:of )?({_MONTH})(?!\w| \d\d?\b)(?:,? ({_YEAR}){_END})?", _day_first),
        (rf"\b({_MONTH}) {_DAY}(?:{_DASH}{_DAY})?\b{_END}(?:,? ({_YEAR}){_END})?", _month_first),
        (rf"\b({_MONTH}) (?={_YEAR})", lambda m: f"{_month(m[1])} "),
        (
            r"(?<![\w+])(?:\+\d{1,3}[ -]?)?(?:\(\d{3}\) ?|(?:1-)?\d{3}[-. ](?=\d{3}[-.]))?"
            r"\d{3}(?:-|(?<=\.\d{3})\.)\d{4}\b(?<!00-\d\d00)|\+\d{1,3}(?: \d{2,4}){2,5}\b",
            lambda m: ("plus " if m[0][0] == "+" else "") + ", ".join(map(_digits, re.findall(r"\d+", m[0]))),
        ),
        (r"(?<![\d-])\d+(?:-\d+){3,}", lambda m: ", ".join(map(_digits, m[0].split("-")))),  # an ISBN, a card
        (rf"(?<=\d){_DASH}(?=\d\d?:\d\d)|(?<=[AaPp][Mm]){_DASH}(?=\d)", " to "),
        (
            rf"{_START}(?<![\w:$])(?P<hour>[01]?\d|2[0-4])"
            rf"(?::(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d))?)?{_END}{half}",
            _time,
        ),
        (rf"(?:\b(?:US|AU?|CA?|NZ|HK)(?=\$))?({_CURRENCY}) ?({_NUMBER})(?:{_DASH}\1?({_NUMBER}))?{_SCALE}", _price),
        (rf"({_WHOLE_NUMBER}){_SCALE} ?({_CURRENCY})(?!\w)", lambda m: _money(m[3], m[1], m[2])),
        (r"(?<!\d)(?:(?<![^\W\d])[vV](?=\d))?\d+(?:\.\d+){2,}", lambda m: _version(m[0])),
        (r"\b(\d)['’] ?(\d\d?)[\"”]", lambda m: f"{_words(m[1])} foot {_words(m[2])}"),
        (r"(?<![\w.,/])(?:(\d{1,3}) )?(\d\d?)/(\d{1,3})(?![\w/])", _fraction),
        (r"(?<=\d) ?(?=[½¼¾⅓⅔])", " and "),
        (rf"\b({_YEAR}){_DASH}({_YEAR}|\d\d)\b{_END}(?!-)", lambda m: f"{_year(m[1])} to {_year(m[2])}"),
        (rf"(?<![\w.,-])({_NUMBER}%?){_DASH}(?={_NUMBER}(?![\d-]))", r"\1 to "),
        (r"(?<=\d) - (?=\d[\d.,]* =)", " minus "),
        (r"(?<=\d) ?x ?(?=\d)", " by "),
        (r"(?<=\d):(?=\d)", " to "),
        (r"(?<![\w.,])['’]?(\d0|\d\d\d0)['’]?s\b", _decade),
        (rf"{_START}(\d{{1,3}}(?:,\d{{3}}){{1,4}}|\d{{1,15}})(?i:st|nd|rd|th)\b", lambda m: _ordinal(m[1])),
        (rf"(?<!\w)({_NUMBER})([ -]?)({_UNIT})(?![\w'’-])(?:\.(?= [a-z]))?", _measure),
        (rf"(?<!\w){_START}{_YEAR}\b{_END}", _year_or_count),
        (_WHOLE_NUMBER, _plain_number),
    ]
    symbols: list[tuple[str, Spell]] = [
        (f"[{re.escape(''.join(_SYMBOLS))}]", lambda m: f" {_SYMBOLS[m[0]]} "),
        (r"(?<= )[<>](?= )", lambda m: "less than" if m[0] == "<" else "more than"),
        (r"/(?=(?:hour|day|week|month|year|night|person)\b)", " per "),
    ]
    return [(re.compile(pattern), spell) for pattern, spell in (*words, *(numbers if with_digits else ()), *symbols)]


def _version(text: str) -> str:
    lead = "version " if text[0] in "vV" else " "
    return lead + " point ".join(map(_number, text.lstrip("vV").split(".")))


def _ordinal(text: str) -> str:
    return _words(text.replace(",", ""), "ordinal")
