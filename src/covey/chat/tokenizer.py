"""What the lead needs of a tokenizer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    template: str | None
    template_tokens: Mapping[str, str]  # bos_token and its like
    special_tokens: Mapping[str, int]
    stop_tokens: frozenset[int]
    suppressed_tokens: tuple[int, ...] = ()
    leading_token: int | None = None  # starts every prompt, whether or not the template writes it


class Tokenizer(Protocol):
    format: ChatFormat

    def encode(self, text: str, parse_special: bool) -> list[int]: ...

    def decoder(self) -> Callable[[int], str]:
        """For one reply: takes each token and gives the characters that it completes."""
