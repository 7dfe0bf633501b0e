"""What the names of GGUF files say."""

import re
from collections.abc import Iterable

GGUF_NAME = re.compile(r"(.+?)(?:-\d{5}-of-(\d{5}))?\.gguf", re.IGNORECASE | re.DOTALL)
QUANTIZATION_NAME = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|B?F(?:16|32)|MXFP4)\w*", re.IGNORECASE | re.ASCII)
_BEST_PROJECTORS = ("F16", "BF16", "Q8_0")


def gguf_stem(name: str) -> str | None:
    """A GGUF file's name without its part number and extension."""
    match = GGUF_NAME.fullmatch(name)
    return match[1] if match else None


def is_projector(name: str) -> bool:
    return "mmproj" in (gguf_stem(name) or "").rpartition("/")[2].lower()


def is_model(name: str) -> bool:
    stem = gguf_stem(name)
    return stem is not None and not is_projector(name) and not stem.lower().endswith("imatrix")


def _base_name(name: str) -> str:
    """What is left without the quantisation, and without the words that mark a projector."""
    plain = QUANTIZATION_NAME.sub("", str(gguf_stem(name)).rpartition("/")[2]).lower()
    return re.sub(r"mmproj|model|[\W_]", "", plain)


def projectors_for(model: str, names: Iterable[str]) -> list[str]:
    """Best first. Among several models, a projector must be named after its own."""

    def rank(name: str) -> tuple[bool, list[bool], str]:
        kinds = QUANTIZATION_NAME.findall(name.upper())
        return _base_name(name) != own, [best not in kinds for best in _BEST_PROJECTORS], name

    listed, own = list(names), _base_name(model)
    is_alone = {_base_name(name) for name in listed if is_model(name)} <= {own}
    return sorted((name for name in listed if is_projector(name) and (is_alone or _base_name(name) == own)), key=rank)
