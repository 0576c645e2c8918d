"""A caller's text, checked."""

from ...artifacts.errors import Error


def check_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise Error(f"{what} must be a string, not {type(text).__name__}.")
    if not text.strip():
        raise Error(f"{what} is empty. Give at least one word.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{what} is not valid Unicode at character {error.start}. Pass it as UTF-8.") from error
    return text
