"""The tokenizer of a safetensors checkpoint: its own tokenizer.json, run by the `tokenizers` library."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from covey.chat.tokenizer import ChatFormat
from covey.errors import bad_model
from covey.models.files import parse_json_object


def _read_json(path: Path) -> dict[str, Any]:
    return parse_json_object(path.name, path.read_bytes()) if path.exists() else {}


def _template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text(encoding="utf-8-sig")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((entry.get("template") for entry in template if entry.get("name") == "default"), None)
    return template if isinstance(template, str) else None


class HfTokenizer:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokenizer.json"
        try:
            editable = tokenizers.Tokenizer.from_str(self._path.read_text(encoding="utf-8-sig"))
            editable.padding = editable.truncation = None
            self._tokenizer = editable.compile()
        except ValueError as error:
            raise bad_model(f"tokenizer.json is not usable: {error}") from error

        settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
        named = {key: value for key, value in settings.items() if key.endswith("_token")}
        spelled = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        template_tokens = {key: value for key, value in spelled.items() if isinstance(value, str)}

        stops = [self._tokenizer.token_to_id(template_tokens.get("eos_token", ""))]
        for name in ("config.json", "generation_config.json"):
            listed = _read_json(folder / name).get("eos_token_id")
            stops += listed if isinstance(listed, list) else [listed]
        self.format = ChatFormat(
            template=_template(folder, settings),
            template_tokens=template_tokens,
            special_tokens={token.content: id for id, token in self._tokenizer.added_tokens.items() if token.special},
            added_tokens=tuple(token.content for token in self._tokenizer.added_tokens.values() if not token.special),
            stop_tokens=frozenset(token for token in stops if isinstance(token, int)),
        )

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        import llguidance  # which knows how each kind of tokenizer spells a byte

        table = llguidance.LLTokenizer(self._path.read_text(encoding="utf-8-sig"), slices=[])
        pieces = [table.decode_bytes([token]) for token in range(table.vocab_size)]
        for token, added in self._tokenizer.added_tokens.items():
            pieces[token] = added.content.encode()
        return pieces

    def encode(self, text: str, parse_special: bool, add_special: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special, encode_special_tokens=not parse_special).ids

    def decoder(self) -> Callable[[int], str]:
        stream = self._tokenizer.decode_stream(skip_special_tokens=True)
        return lambda token: stream.step(token) or ""
