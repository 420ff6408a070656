"""Every tool and reasoning parser that the installed vLLM ships, behind our text pipeline."""

import json
import logging
import random

import pytest
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from pdserve_proto.v1 import inference_pb2 as pb
from tests.support.rendering import parsers
from tests.support.rendering.misread import MISREAD, TOOLS
from tests.support.rendering.parsers import FORMATS, call, gist, reply, request, written

# `hf` is made from a template in its model's files. gpt-oss's parsers read token ids, and have tests of their own.
ELSEWHERE = {"hf", "openai", "openai_gptoss"}
TOOL_PARSERS = sorted(set(ToolParserManager.list_registered()) - ELSEWHERE)
REASONING_PARSERS = sorted(set(ReasoningParserManager.list_registered()) - ELSEWHERE)
CASES = 30
WORDS = ("Sure. ", "It is 4.", "\n", "안녕 🦀", "a < b", '{"city": "Oslo"}', '{"name": "Ann", "age": 30}', "[1, 2, 3]")
THOUGHTS = (
    *(f"<{tag}>Hm.</{tag}>" for tag in ("think", "seed:think", "mm:think", "ifm|think")),
    "Hm.</think>",
    "[THINK]Hm.[/THINK]",
    "<|channel>thought\nHm.<channel|>",
    "<think>\nHm.\n</think>\n<answer>\n",
    "Here is my thought process: Hm. Here is my response: ",
    "<|START_THINKING|>Hm.<|END_THINKING|>",
    "<|plamo:begin_think:plamo|>Hm.<|plamo:end_think:plamo|>",
    "<|content_thinking|>Hm.<|end_message|>",
    "<|open|>think<|sep|>Hm.<|close|>think<|sep|>",
    " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>",
)
OPTIONS = (
    {"tools": TOOLS},
    {"tools": TOOLS},
    {"tools": TOOLS, "parallel_tool_calls": False},
    {"tools": TOOLS, "include_reasoning": False},
    {"tools": TOOLS, "tool_choice": "none"},
    {"tools": TOOLS, "tool_choice": "required"},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "greet"}}},
    {},
)


@pytest.fixture(autouse=True)
def quiet():
    """Parsers log a traceback for each text that is no call."""
    logging.disable(logging.ERROR)
    yield
    logging.disable(logging.NOTSET)


def parser(tool=None, reasoning=None):
    return ParserManager.get_parser(tool, reasoning, enable_auto_tools=True, tokenizer=parsers.tokenizer())


def own_reading(kind, body, token_ids):
    """What `vllm serve` makes of these tokens when it does not stream."""
    text = parsers.tokenizer().decode(token_ids[:-1])
    try:
        reasoning, content, calls = kind(parsers.tokenizer(), body.tools).parse(text, body, True, token_ids)
    except ValueError:  # It answers with an error. We give the text.
        return "", text, []
    calls = [] if body.tool_choice == "none" else (calls or [])[: None if body.parallel_tool_calls else 1]
    return (body.include_reasoning and reasoning) or "", content or "", [(c.name, c.arguments) for c in calls]


def answers(rng, forms, thoughts, names):
    """Token ids that mix words, calls and thoughts. Some are cut short, or have a piece missing."""
    for _ in range(CASES):
        calls = [call(form, rng.choice(names), rng.choice(("Oslo", "서울"))) for form in forms]
        pieces = [rng.choice(rng.choice((WORDS, calls or WORDS))) for _ in range(rng.randint(1, 3))]
        *token_ids, end = written("".join([*rng.sample(thoughts, min(len(thoughts), rng.randint(0, 1))), *pieces]))
        start, stop = sorted(rng.choices(range(1, len(token_ids) + 1), k=2))
        token_ids = rng.choice((token_ids, token_ids, token_ids[:stop], token_ids[:start] + token_ids[stop:]))
        if "\ufffd" not in parsers.tokenizer().decode(token_ids):
            yield [*token_ids, end]


def compare(kind, rng, forms, thoughts=(), names=("weather", "greet", "Ann")):
    for token_ids in answers(rng, forms, thoughts, names):
        body, text = request(**rng.choice(OPTIONS)), parsers.tokenizer().decode(token_ids)
        expected = own_reading(kind, body, token_ids)
        assert gist(reply(kind, body, token_ids, whole=True, resume_at=rng.randrange(len(token_ids)))) == expected, text

        streamed = gist(reply(kind, body, token_ids, whole=False))
        assert streamed == gist(reply(kind, body, token_ids, whole=False, resume_at=rng.randrange(len(token_ids))))
        assert len(streamed[2]) >= len(expected[2]), text
        if not streamed[2] and body.include_reasoning:
            assert is_within(expected[1], streamed[0] + streamed[1]), (text, streamed, expected)


def is_within(words, text):
    characters = iter(text)
    return all(character in characters for character in "".join(words.split()))


def formats_of(kind):
    def is_read(form):
        calls = own_reading(kind, request(tools=TOOLS), written(call(form)))[2]
        return [name for name, _ in calls] == ["weather"] and "Oslo" in calls[0][1]

    return list(filter(is_read, FORMATS))


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_a_whole_reply_is_the_tool_parsers_own_and_a_stream_loses_nothing_of_it(name):
    kind = parser(tool=name)
    forms = formats_of(kind)
    assert forms, "add this parser's format to FORMATS"
    # In a stream, these two turn a call of an unknown tool into text of their own making.
    options = {"names": ("weather", "greet")} if name in ("dots", "minicpm5") else {}
    compare(kind, random.Random(name), forms, **options)


@pytest.mark.parametrize("name", REASONING_PARSERS)
def test_a_whole_reply_is_the_reasoning_parsers_own_and_a_stream_loses_nothing_of_it(name):
    compare(parser(reasoning=name), random.Random(name), (), THOUGHTS)


@pytest.mark.parametrize(
    ("tool", "reasoning"),
    [("hermes", "qwen3"), ("hermes", "deepseek_r1"), ("qwen3_coder", "qwen3"), ("kimi_k2", "kimi_k2")],
)
def test_the_same_holds_for_a_tool_parser_behind_a_reasoning_parser(tool, reasoning):
    compare(parser(tool, reasoning), random.Random(tool), formats_of(parser(tool)), THOUGHTS[:1])


either_way = pytest.mark.parametrize("whole", [True, False], ids=["whole", "streamed"])


@either_way
@pytest.mark.parametrize(("name", "text", "calls"), MISREAD)
def test_what_a_streaming_parser_misreads_arrives_as_it_was_meant(name, text, calls, whole):
    choice = reply(parser(name), request(tools=TOOLS), written(text), whole=whole)
    assert [(each.name, json.loads(each.arguments)) for each in choice.tool_calls] == calls
    assert choice.finish_reason == (pb.FINISH_REASON_TOOL_CALLS if calls else pb.FINISH_REASON_STOP)
    assert calls or choice.text == text


def test_a_call_that_is_cut_short_is_not_streamed_again_as_text():
    choice = reply(
        parser("hermes"), request(tools=TOOLS), written('<tool_call>{"name": "greet", "arguments": {"na'), whole=False
    )
    assert gist(choice) == ("", "", [("greet", '{"na')])
    assert choice.finish_reason == pb.FINISH_REASON_STOP


@pytest.mark.parametrize(
    ("rest", "kept", "finish"),
    [
        ('a</tool_call>b"}}</tool_call>', 'b"}}', pb.FINISH_REASON_STOP),
        ('a"}}</tool_call><tool_call>{oops}</tool_call>', "{oops}", pb.FINISH_REASON_TOOL_CALLS),
    ],
)
def test_what_follows_a_streamed_call_and_is_no_call_arrives_as_text(rest, kept, finish):
    text = '<tool_call>{"name": "greet", "arguments": {"name": "' + rest
    choice = reply(parser("hermes"), request(tools=TOOLS), written(text), whole=False)
    assert kept in choice.text and "greet" not in choice.text
    assert (len(choice.tool_calls), choice.finish_reason) == (1, finish)


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_an_argument_that_spells_a_tools_name_changes_no_streamed_call(name):
    for form in formats_of(kind := parser(tool=name)):
        for tool, city in (("weather", "greet"), ("weather", "weather")):
            body, token_ids = request(tools=TOOLS), written(call(form, tool, city))
            calls = gist(reply(kind, body, token_ids, whole=False))[2]
            assert [each for each, _ in calls] == [tool] and city in calls[0][1], form


@either_way
@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1"])
def test_an_answer_that_continues_after_its_reasoning_is_not_taken_for_reasoning(name, whole):
    text = " three." + call(FORMATS[3])
    prompt = "<think>Hm.</think>One, two,"
    choice = reply(parser("hermes", name), request(tools=TOOLS), written(text), whole=whole, prompt=prompt)
    assert gist(choice) == ("", " three.", [("weather", '{"city": "Oslo"}')])
