"""The one request that every API dialect is translated into."""

import secrets
from collections.abc import Mapping
from typing import Any

from msgspec import Struct


class Message(Struct, frozen=True):
    role: str
    content: str
    extras: dict[str, Any] = {}  # handed to the template as they are, such as reasoning_content


class Sampling(Struct, frozen=True, kw_only=True):
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.05
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    repetition_context_size: int = 64
    seed: int = 0


def choose_sampling(advice: Mapping[str, float], chosen: Mapping[str, Any]) -> Sampling:
    """What the caller chose, then the advice for the model, then the defaults."""
    values: dict[str, Any] = {"seed": secrets.randbits(63), **advice, **chosen}
    return Sampling(**values | {"top_k": int(values.get("top_k", 0))})


class ChatRequest(Struct, frozen=True, kw_only=True):
    messages: tuple[Message, ...]
    sampling: Sampling = Sampling()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    template_options: dict[str, Any] = {}
    uses_prefix_cache: bool = True
    speculates: bool = True
    ignores_end: bool = False  # never choose a token that ends the reply
