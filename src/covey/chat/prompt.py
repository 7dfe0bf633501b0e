"""Turns a chat into token ids."""

import re
import secrets
from typing import Any

from covey.chat.request import ChatRequest
from covey.chat.template import ChatTemplate
from covey.chat.tokenizer import Tokenizer
from covey.errors import CoveyError, Fault, bad_model

# Text this many times longer than the context is refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 32


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self._format, self._context = tokenizer, tokenizer.format, context
        if self._format.template is None:
            raise bad_model("The model has no chat template. Use its instruct or chat version.")
        self._template = ChatTemplate(self._format.template)
        spellings = sorted((text for text in self._format.special_tokens if len(text) > 1), key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._special_start = re.compile(f"(?={self._special.pattern}).", re.DOTALL)
        # Put inside anything in a message that spells a special token, so that it stays text.
        self._wedge = str(secrets.randbits(96))

    def build(self, request: ChatRequest) -> list[int]:
        characters = sum(len(message.content) for message in request.messages)
        if characters > MAX_CHARACTERS_PER_TOKEN * self._context:
            raise self._too_long(f"{characters} characters")
        messages = [
            {**message.extras, "role": message.role, "content": message.content} for message in request.messages
        ]
        text = self._template.render(
            {
                **self._defuse(request.template_options),
                **self._format.template_tokens,
                "messages": self._defuse(messages),
                "add_generation_prompt": True,
            }
        )
        tokens = self._encode_around_wedges(text) if self._wedge in text else self._tokenizer.encode(text, True)
        if self._format.leading_token is not None and tokens[:1] != [self._format.leading_token]:
            tokens.insert(0, self._format.leading_token)
        if not tokens:
            raise CoveyError("The model's chat template made an empty prompt of these messages.")
        if len(tokens) >= self._context:
            raise self._too_long(f"{len(tokens)} tokens")
        return tokens

    def _too_long(self, size: str) -> CoveyError:
        return CoveyError(
            f"This model's maximum context length is {self._context} tokens, and the prompt has {size}. "
            "Shorten it, or load the model with a larger --context.",
            Fault.CONTEXT_LENGTH,
        )

    def _defuse(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special_start.sub(lambda match: match[0] + self._wedge, value)
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse(item) for key, item in value.items()}
        return [self._defuse(item) for item in value] if isinstance(value, list) else value

    def _encode_around_wedges(self, text: str) -> list[int]:
        tokens = []
        for index, piece in enumerate(self._special.split(text)):
            if index % 2:
                tokens.append(self._format.special_tokens[piece])
            elif piece:
                tokens += self._tokenizer.encode(piece.replace(self._wedge, ""), False)
        return tokens
