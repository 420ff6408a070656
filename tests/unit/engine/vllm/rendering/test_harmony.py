"""gpt-oss's real parser behind our text pipeline."""

import random

import pytest
import tokenizers
import transformers
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser import ParserManager

from pdserve_proto.v1 import inference_pb2 as pb
from tests.support.rendering.misread import TOOLS
from tests.support.rendering.parsers import gist, reply, request

THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
WORDS = "<|channel|>commentary<|message|>Let me look.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>'
ANSWER = "<|channel|>final<|message|>It is 4.<|return|>"
# The parser reads token ids with a vocabulary of its own, so the pipeline's tokenizer need not know them.
TOKENS = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel({"Hi": 0}, "Hi"))
)
KIND = ParserManager.get_parser("openai", "openai_gptoss", enable_auto_tools=True, is_harmony=True)


def written(text):
    return get_encoding().encode(text, allowed_special="all")


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("options", "calls"),
    [({"tools": TOOLS}, [("weather", '{"city": "Oslo"}')]), ({"tools": TOOLS, "tool_choice": "none"}, []), ({}, [])],
    ids=["auto", "none", "no tools"],
)
def test_a_call_is_returned_only_where_the_request_allows_one(options, calls, whole):
    choice = reply(KIND, request(**options), written(THOUGHT + WORDS + CALL), whole=whole, tokens=TOKENS)
    assert gist(choice) == ("Hm.", "Let me look.", calls)
    assert choice.finish_reason == (pb.FINISH_REASON_TOOL_CALLS if calls else pb.FINISH_REASON_STOP)


def test_a_whole_reply_is_the_parsers_own():
    rng, body = random.Random(0), request(tools=TOOLS)
    for _ in range(60):
        token_ids = written("".join([*rng.choices((THOUGHT, WORDS), k=rng.randint(0, 3)), rng.choice((CALL, ANSWER))]))
        token_ids = token_ids[: rng.choice((None, rng.randint(1, len(token_ids))))]
        reasoning, content, calls = KIND(TOKENS, body.tools).parse("", body, True, token_ids)
        choice = reply(KIND, body, token_ids, whole=True, tokens=TOKENS, resume_at=rng.randrange(len(token_ids)))
        assert gist(choice) == (reasoning or "", content or "", [(c.name, c.arguments) for c in calls or ()])
