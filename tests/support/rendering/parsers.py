"""vLLM's real parsers behind our text pipeline, with no engine, and calls in the formats that they read."""

import ast
import functools
import json
import re
from pathlib import Path

import tokenizers
import transformers
import vllm
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.tokenizers.hf import get_cached_tokenizer

from pdserve.contract import deltas
from pdserve.worker.services import wire
from pdserve_engine.text.pipeline import Pipeline
from pdserve_engine.types import Output, Plan, Prompt
from pdserve_engine.vllm.compat.detokenizer import VllmDetokenizer
from pdserve_engine.vllm.rendering.dialects.chat import ChatReader
from pdserve_engine.vllm.rendering.parsing import ParserInputs, StreamParser, WholeParser
from pdserve_proto.v1 import inference_pb2 as pb

_MARKER = re.compile(r"</?[\w|｜▁:/.-]{2,40}>|\[/?[A-Z_]{3,20}\]")  # noqa: RUF001

# NAME is the tool's name, ARGS its arguments as JSON, and VALUE its one argument, `city`.
_JSON = '{"name": "NAME", "arguments": ARGS}'
_PAIR = "<arg_key>city</arg_key><arg_value>VALUE</arg_value>"
_FUNCTION = "<function=NAME>\n<parameter=city>\nVALUE\n</parameter>\n</function>"
_INVOKE = '<invoke name="NAME"><parameter name="city">VALUE</parameter></invoke>'
_DSML = '<!invoke name="NAME">\n<!parameter name="city" string="true">VALUE</!parameter>\n</!invoke>'
_DEEPSEEK = "<!tool_calls_begin!><!tool_call_begin!>%s<!tool_call_end!><!tool_calls_end!>"
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
FORMATS = [
    _JSON,
    f"[{_JSON}]",
    f"functools[{_JSON}]",
    *(f"<{tag}>\n{_JSON}\n</{tag}>" for tag in ("tool_call", "longcat_tool_call")),
    f"<tool_calls>[{_JSON}]</tool_calls>",
    f"<|tool_call|>[{_JSON}]",
    f"<function_call> {_JSON}",
    f"function call<|role_sep|>\n{_JSON}",
    f"<|action_start|><|plugin|>{_JSON}<|action_end|>",
    '<|tools_prefix|>[{"NAME": ARGS}]<|tools_suffix|>',
    '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "NAME", "parameters": ARGS}]<|END_ACTION|>',
    f"[TOOL_CALLS] [{_JSON}]",
    '[NAME(city="VALUE")]',
    '<|tool_call_start|>[NAME(city="VALUE")]<|tool_call_end|>',
    '<function_calls>NAME(city="VALUE")</function_calls>',
    *(f"<{tag}>\n{_FUNCTION}\n</{tag}>" for tag in ("tool_call", "seed:tool_call")),
    f"<tool_call>NAME\n{_PAIR}</tool_call>",
    f"<tool_calls><tool_call>NAME<tool_sep>{_PAIR}</tool_call></tool_calls>",
    f"<tool_calls><tool_call>NAME{_PAIR}</tool_call></tool_calls>",
    re.sub("(</?)", r"\1ifm|", f"<tool_calls><tool_call>NAME\n{_PAIR}</tool_call></tool_calls>"),
    *(f"<{tag}>{_INVOKE}</{tag}>" for tag in ("minimax:tool_call", "dots_function_call")),
    "<tool_call><function=NAME><parameter=city>VALUE</parameter></function></tool_call>",
    '<tool_call><invoke name="NAME"><city>VALUE</city></invoke></tool_call>'.replace("<", "]<]minimax[>[<"),
    " to=NAME<|message|>" + re.sub("(</?)", r"\1atem:", f"<function_calls>{_INVOKE}</function_calls>") + "<|eom|>",
    '<|content_invoke_tool_json|>{"name": "NAME", "args": ARGS}<|end_message|>',
    '<|open|>tools<|sep|><|open|>call tool="NAME" index="1"<|sep|><|open|>argument key="city" type="string"<|sep|>'
    "VALUE<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|>",
    re.sub(
        r"<(\w+)>",
        r"<|plamo:\1:plamo|>",
        "<begin_tool_requests><begin_tool_request><begin_tool_name>NAME<end_tool_name><begin_tool_arguments>"
        "<|plamo:constrain|>json<|plamo:msg|>ARGS<end_tool_arguments><end_tool_request><end_tool_requests>",
    ),
    (_DEEPSEEK % ("function<!tool_sep!>" + re.sub("(</?)", r"\1steptml:", _INVOKE))).replace("!", _BAR),
    f"<!calls>\n{_DSML}\n</!calls>".replace("!", f"{_BAR}DSML{_BAR} "),
    '<function name="NAME"><param name="city">VALUE</param></function>',
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>ARGS<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "<start_function_call>call:NAME{city:<escape>VALUE<escape>}<end_function_call>",
    '<|tool_call>call:NAME{city:<|"|>VALUE<|"|>}<tool_call|>',
    *(f"<!{tag}>\n{_DSML}\n</!{tag}>".replace("!", f"{_BAR}DSML{_BAR}") for tag in ("function_calls", "tool_calls")),
    *(
        (_DEEPSEEK % call).replace("_", "\N{LOWER ONE EIGHTH BLOCK}").replace("!", _BAR)
        for call in ("NAME<!tool_sep!>ARGS", "function<!tool_sep!>NAME\n```json\nARGS\n```")
    ),
]


def call(form, name="weather", city="Oslo"):
    text = form.replace("NAME", name).replace("ARGS", json.dumps({"city": city}, ensure_ascii=False))
    return text.replace("VALUE", city)


@functools.cache
def markers(path):
    """What looks like a special token among a module's strings."""
    nodes = ast.walk(ast.parse(Path(path).read_text()))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return sorted({found for text in texts if len(text) < 80 for found in _MARKER.findall(text)})


@functools.cache
def tokenizer():
    """It spells text in bytes, and has a token for every marker that any parser looks for."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġ</", "</", "think"]  # OLMo needs the last.
    made = tokenizers.Tokenizer(tokenizers.models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    folders = (Path(vllm.__file__).parent / name for name in ("parser", "reasoning", "tool_parsers"))
    made.add_tokens(sorted({mark for folder in folders for path in folder.rglob("*.py") for mark in markers(path)}))
    return get_cached_tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="<|the_end|>"))


def request(**fields):
    return ChatCompletionRequest.model_validate({"messages": [{"role": "user", "content": "Hi"}], **fields})


def reply(kind, body, token_ids, *, whole, tokens=None, prompt="Hi", resume_at=0):
    """The choice that a caller gets if the model writes these tokens, the last of which ends the answer."""
    tokens, reader = tokens or tokenizer(), ChatReader(None)
    parser_request = reader.parser_request(json.loads(json.dumps(reader.parser_inputs(body))))
    rendered = Prompt(Plan(n=1, max_tokens=10**6, whole=whole), tokens.encode(prompt, add_special_tokens=False))

    def start():
        inputs = ParserInputs(kind, lambda made: made(tokens, body.tools), parser_request, rendered.token_ids)
        parser = (WholeParser if whole else StreamParser)(inputs, "seed")
        return Pipeline(rendered.plan, VllmDetokenizer(tokens, rendered), parser)

    pipeline, sent = start(), []
    for position, token_id in enumerate(token_ids):
        if position and position == resume_at:
            pipeline = start()
            assert all(map(pipeline.catch_up, token_ids[:position]))
        delta = pipeline.feed(Output([token_id], stopped=position == len(token_ids) - 1))
        sent.append(pb.ChoiceDelta())
        wire.fill_delta(sent[-1], 0, delta, rendered, pipeline)
    return deltas.join(sent)


def written(text):
    return [*tokenizer().encode(text, add_special_tokens=False), tokenizer().eos_token_id]


def gist(choice):
    return choice.reasoning, choice.text, [(each.name, each.arguments) for each in choice.tool_calls]
