"""What a text says to the model and not to the listener. Nothing rewrites or divides it."""

import re

_PINYIN = (
    r"(?:[zcs]h|[bpmfdtnlgkhjqxrzcsyw])(?:[iuv]?(?:a[io]|ei|ou|[aeo]ng|[ae]n|[aeo])|i(?:ng?|u)?|u[in]?|vn?)"
    r"|a[io]|e[ir]|ou|[ae]ng?"
)
_IPA = "ˈˌːəɚɛɜɪɔʊʌæɑɒθðʃʒŋɹɾʔɡ"
TAG = re.compile(
    "|".join(
        (
            r"\[(?:S\d{1,2}|[A-Za-z][A-Za-z_-]{0,30})\]",  # [S1], [laughter]
            r"\[(?:pause|break|silence)[ :=]?[\d.]{1,6} ?(?:m?s)?\]",
            r"\[(?:[A-Z]{1,2}[012]? ){1,20}[A-Z]{1,2}[012]?\]",  # phonemes: [B EY1 S]
            r"<\|[\w-]{1,40}\|>|</?[a-z_]{1,20}(?: [a-z_]{1,20}=\"[^\"<>]{0,40}\"){0,4} ?/?>|\$\{\w{1,20}:\w{1,20}\}",
            rf"(?<![A-Za-z0-9/])/(?=[^/]{{0,80}}[{_IPA}])[^/]{{1,200}}/(?![A-Za-z0-9/])",
            rf"(?<![A-Za-z0-9])(?:{_PINYIN}|{_PINYIN.upper()})[1-5](?![A-Za-z0-9]|\.\d)",  # a syllable and its tone
        )
    )
)
