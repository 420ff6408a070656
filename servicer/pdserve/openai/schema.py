"""The request bodies that the front takes. Nulls are dropped before a body is matched against them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Int32 = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]

# Accepted and unused: they do not change the answer.
BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_retention"}

# Not implemented, but harmless at these values, which many clients always send.
NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "suffix": "",
    "use_beam_search": False,
    "length_penalty": 1,
    "modalities": ["text"],
    "priority": 0,
    "return_tokens_as_token_ids": False,
}


class _Url(Struct):
    url: str


class _InputAudio(Struct):
    data: str


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _Url | str | None = None
    video_url: _Url | str | None = None
    audio_url: _Url | str | None = None
    input_audio: _InputAudio | None = None


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Called
    id: str | None = None


class Message(Struct):
    """Clients send earlier replies back whole, so other keys are allowed."""

    role: str
    content: str | list[Part | str] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    function_call: Any = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class Body(Struct, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Int32 | None = None
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    min_tokens: Int32 | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    seed: Int64 | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[TokenId, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[TokenId] | None = None
    ignore_eos: bool | None = None
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1)] | None = None
    bad_words: list[str] | None = None
    prompt_logprobs: Int32 | None = None
    echo: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None
    prompt_cache_key: str | None = None
    return_token_ids: bool = False


class ChatBody(Body, kw_only=True):
    messages: list[Message]
    logprobs: bool = False
    top_logprobs: Int32 = 0
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None


class CompletionBody(Body, kw_only=True):
    prompt: str | list[Any]
    logprobs: Int32 | None = None
