"""Which class lays out a speech model's prompts: our own, or one that another package registers."""

from ...artifacts.errors import Error
from ...artifacts.plugins import find_plugin, known_names
from .csm import CsmPrompts
from .humaneness import HumanenessPrompts
from .moss import LocalPrompts, LocalV15Prompts, NanoPrompts
from .qwen3_tts import Qwen3TtsPrompts
from .speech import SpeechPrompts

ENTRY_POINTS = "framekiln.prompts"  # each is named as a plan's `prompt.builder` names it
BUILDERS: dict[str, type[SpeechPrompts]] = {
    "humaneness-voice": HumanenessPrompts,
    "moss-tts-nano": NanoPrompts,
    "moss-tts-local": LocalPrompts,
    "moss-tts-local-v1.5": LocalV15Prompts,
    "qwen3-tts": Qwen3TtsPrompts,
    "csm": CsmPrompts,
}


def find_builder(name: str) -> type[SpeechPrompts]:
    """Another package's builder comes before ours, so that it keeps working if we later take on its name."""
    plugin = find_plugin(ENTRY_POINTS, name, "prompt builder")
    if plugin:
        if not (isinstance(plugin.loaded, type) and issubclass(plugin.loaded, SpeechPrompts)):
            raise Error(f"{plugin.origin}, the prompt builder for {name}, is no SpeechPrompts. Tell its authors.")
        return plugin.loaded
    if name not in BUILDERS:
        raise Error(
            f"This model has {name} prompts, and the prompt builders here are {known_names(ENTRY_POINTS, BUILDERS)}. "
            "Upgrade framekiln, or install the package that adds them."
        )
    return BUILDERS[name]
