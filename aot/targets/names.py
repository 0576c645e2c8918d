"""`--target`: an architecture, or a card by its common name."""

import re

from ...artifacts.errors import Error, unknown
from ...kernels.gpus import ARCHITECTURES

CARDS = {
    "sm_75": "T4, T4G, RTX 2060, RTX 2070, RTX 2080, Titan RTX",
    "sm_80": "A100, A800, A30",
    "sm_86": "A10, A10G, A2, A16, A40, RTX 3050, RTX 3060, RTX 3070, RTX 3080, RTX 3090, RTX A2000, RTX A4000, "
    "RTX A4500, RTX A5000, RTX A6000",
    "sm_89": "L4, L20, L40, L40S, RTX 4050, RTX 4060, RTX 4070, RTX 4080, RTX 4090, RTX 2000 Ada, RTX 4000 Ada, "
    "RTX 5000 Ada, RTX 6000 Ada",
    "sm_90": "H100, H200, H800, H20, GH200",
    "sm_100": "B100, B200, GB200",
    "sm_120": "RTX 5050, RTX 5060, RTX 5070, RTX 5080, RTX 5090, RTX PRO 4000, RTX PRO 5000, RTX PRO 6000",
}
# Makers, editions and sizes of memory, as nvidia-smi prints them. None changes the architecture.
_PASSED_OVER = re.compile(
    r"\b(nvidia|geforce|tesla|super|laptop|gpu|generation|blackwell|server|workstation|edition|pcie|nvl|sxm\d?|hbm\de?"
    r"|\d+ ?gb)\b|(?<![a-z])ti\b"
)


def _bare(name: str) -> str:
    words = re.sub(r"[-_\s]+", " ", name.casefold())
    return re.sub(r"rtx| ", "", _PASSED_OVER.sub("", words))


_BY_NAME = {_bare(card): architecture for architecture, cards in CARDS.items() for card in cards.split(", ")}
_BY_NAME |= {_bare(architecture): architecture for architecture in ARCHITECTURES}
_BY_NAME |= {"{}.{}".format(*gpu.capability): architecture for architecture, gpu in ARCHITECTURES.items()}


def parse_target(name: object) -> str:
    """The architecture of `sm_89`, `8.9`, `L4` or `NVIDIA GeForce RTX 4070 Ti`."""
    if not isinstance(name, str):
        raise Error(f"A target is a name, such as sm_89 or L4, not {name!r}.")
    found = _BY_NAME.get(_bare(name))
    if found is None:
        refusal = unknown("target", name[:100], ARCHITECTURES, suggest=False)  # a near name is another GPU
        raise Error(f"{refusal} A card's name will do too, such as T4, A100, A10, L4, RTX 4090, H100 or B200.")
    return found
