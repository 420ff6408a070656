"""Reads each dialect's requests with vLLM's own request class for it."""

from pdserve_engine.vllm.rendering.dialects.chat import ChatReader
from pdserve_engine.vllm.rendering.dialects.completions import CompletionReader
from pdserve_engine.vllm.rendering.dialects.messages import CountTokensReader, MessagesReader
from pdserve_engine.vllm.rendering.dialects.reader import Reader
from pdserve_engine.vllm.rendering.dialects.responses import ResponsesReader
from pdserve_engine.vllm.rendering.dialects.tokens import ChatRenderReader, DetokenizeReader, TokenizeReader

READERS: dict[str, type[Reader]] = {
    "chat": ChatReader,
    "completions": CompletionReader,
    "responses": ResponsesReader,
    "messages": MessagesReader,
    "count_tokens": CountTokensReader,
    "tokenize": TokenizeReader,
    "detokenize": DetokenizeReader,
    "chat_render": ChatRenderReader,
}
