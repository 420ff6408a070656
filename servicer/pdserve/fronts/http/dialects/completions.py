"""OpenAI's Completions API."""

import itertools
import re
from collections.abc import Sequence

from msgspec import Raw
from msgspec.json import encode

from pdserve.contract import affinity, json_text
from pdserve.fronts.http.dialects import logprobs, pieces
from pdserve.fronts.http.dialects.body import Body, Peek
from pdserve.fronts.http.dialects.dialect import Dialect, Json
from pdserve.fronts.http.dialects.replies import ChoicesDialect, ChoicesWriter, prompt_logprobs
from pdserve.router.router import Reply
from pdserve.router.scheduling.prefix_hashes import PrefixHasher
from pdserve.router.scheduling.token_estimate import PromptSummary
from pdserve_engine import limits
from pdserve_engine.errors import invalid
from pdserve_proto.v1 import inference_pb2 as pb

_BATCH = re.compile(rb'\[\s*["\[]')


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, dialect: Dialect, reply: Reply, request_id: str, model: str) -> None:
        super().__init__(dialect, reply, request_id, model)
        self._offsets: dict[int, int] = {}

    def fill_choice(self, choice: Json, number: int, delta: pb.ChoiceDelta, first: bool) -> None:
        prompt = self.reply.answers[number].prompt
        choice["text"] = prompt.echo + delta.text if first else delta.text
        if self.shape.logprobs:
            echoed = prompt.logprobs if first and self.shape.echo else ()
            index = choice["index"]
            if len(echoed) + len(delta.logprobs) <= pieces.SLICE:
                choice["logprobs"] = self._columns(index, [*echoed, *delta.logprobs])
            else:
                parts = itertools.chain(pieces.slices(echoed), pieces.slices(delta.logprobs))
                choice["logprobs"] = pieces.columns(self._columns(index, part) for part in parts)
        if first:
            choice["prompt_token_ids"] = list(prompt.token_ids) if self.shape.prompt_token_ids else None
        if not self.streamed:
            choice["prompt_logprobs"] = prompt_logprobs(prompt)

    def _columns(self, index: int, positions: Sequence[pb.TokenLogprobs]) -> Json:
        offset, as_ids = self._offsets.get(index, 0), self.shape.tokens_as_ids
        columns, self._offsets[index] = logprobs.for_completion(positions, offset, as_ids)
        return columns


def _peek_prompt(data: bytes, prompt: bytes, hasher: PrefixHasher) -> Peek:
    """Peeks at one prompt, which is given as the JSON of some text or of token ids."""
    summary = (
        PromptSummary(prompt.count(b",") + 1)
        if prompt.startswith(b"[")
        else PromptSummary(0, max(0, len(prompt) - len('""')))
    )
    hasher.text(memoryview(prompt)[:-1])
    return Peek(data, summary._replace(hashes=hasher.done()), affinity.key_of([prompt[: affinity.KEY_LENGTH]]))


def _check_prompt_count(batch: bytes) -> None:
    """Counts a large batch's prompts without parsing it, since splitting it into very many would be slow."""
    if json_text.count_outer_values(batch) > limits.PROMPTS:
        raise invalid(f"the number of prompts is over the limit of {limits.PROMPTS:,}", "prompt")


class Completions(ChoicesDialect):
    """One prompt or a batch, each as text or as token ids."""

    def peek(self, body: Body) -> list[Peek]:
        given = body.fields.get("prompt", Raw())
        if not _BATCH.match(memoryview(given)):
            return [_peek_prompt(body.data, bytes(given), body.hasher())]
        if body.values > limits.JSON_NODES:
            _check_prompt_count(bytes(given))
        prompts: list[Raw] = body.get("prompt", list[Raw], [])
        limits.at_most(len(prompts), limits.PROMPTS, "the number of prompts", "prompt")
        options = len(body.data) - len(given)
        limits.at_most(len(prompts) * options, limits.BODY_BYTES, "prompts times the options' bytes")
        peeks = []
        for prompt in map(bytes, prompts):
            if not prompt.startswith((b'"', b"[")):
                raise invalid("prompt must be text, token ids, or a list of either", "prompt")
            peeks.append(_peek_prompt(encode({**body.fields, "prompt": Raw(prompt)}), prompt, body.hasher()))
        return peeks
