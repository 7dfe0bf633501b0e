"""The body of an OpenAI chat request, with exo's extensions."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from covey.chat.request import ChatRequest, Message, Sampling, choose_sampling
from covey.control.cards import Cards
from covey.models.card import ModelCard

MAX_MESSAGES = 100_000
_Integer = Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)]
_Count = Annotated[int, Field(ge=1, lt=1 << 63)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stops = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=64)]
# Each of these changes a reply unless it has one of the values here, so ignoring it would mislead.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "tools": ([],),
    "functions": ([],),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
}


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are supported")
    return "\n".join(part["text"] for part in content)


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "_Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is missing")
        return self

    def translate(self) -> Message:
        extras = self.model_dump(exclude={"role", "content"}, exclude_none=True)
        return Message("system" if self.role == "developer" else self.role, self.content, extras)


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatBody(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    stop: Annotated[_Stops, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    repetition_context_size: Annotated[int, Field(ge=0, lt=1 << 31)] | None = None
    seed: _Integer | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    speculate: bool | None = None
    use_prefix_cache: bool | None = None
    chat_template_kwargs: dict[str, str | bool | _Integer | float | None] | None = None

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> "ChatBody":
        for name, harmless in _UNSUPPORTED.items():
            if (self.model_extra or {}).get(name) not in (None, *harmless):
                raise ValueError(f"`{name}` is not supported")
        return self

    def _template_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.reasoning_effort is not None:
            options = {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        if self.enable_thinking is not None:
            options = {"reasoning_effort": "medium" if self.enable_thinking else "none"} | options
            options["enable_thinking"] = self.enable_thinking
        return options | (self.chat_template_kwargs or {})

    def translate(self, card: ModelCard, cards: Cards, is_benchmark: bool = False) -> ChatRequest:
        chosen = self.model_dump(include=set(Sampling.__struct_fields__), exclude_none=True)
        return ChatRequest(
            messages=tuple(message.translate() for message in self.messages),
            sampling=choose_sampling(
                cards.sampling_advice(card, self._template_options().get("enable_thinking")), chosen
            ),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=tuple(self.stop or ()),
            template_options=self._template_options(),
            uses_prefix_cache=not is_benchmark if self.use_prefix_cache is None else self.use_prefix_cache,
            speculates=not is_benchmark if self.speculate is None else self.speculate,
            ignores_end=is_benchmark,
        )
