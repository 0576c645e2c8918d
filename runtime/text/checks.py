"""A caller's text, checked and normalised."""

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


def normalised(text: str, normalize: object) -> str:
    check_text("The text", text)
    if normalize is None:
        return text
    if not callable(normalize):
        raise Error(f"normalize must be a function from text to text, not {normalize!r}.")
    try:
        rewritten = normalize(text)
    except Exception as error:  # the caller's own code, which must not stop the other requests of a batch
        raise Error(f"normalize failed on this text: {error!r}.") from error
    return check_text("What normalize gave", rewritten)
