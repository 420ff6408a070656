import os

from common import CHAT, FUNCTION, MODEL, PICTURE_CHAT, QUESTION, Paint, call, main

# isort: split
import litellm

HOSTED = f"hosted_vllm/{MODEL}"


@call
def about_a_picture():
    reply = litellm.completion(HOSTED, PICTURE_CHAT)
    return reply.choices[0].message.content, reply.usage.total_tokens


@call
def stream():
    return "".join(chunk.choices[0].delta.content or "" for chunk in litellm.completion(HOSTED, CHAT, stream=True))


@call
def structured():
    return Paint.model_validate_json(
        litellm.completion(HOSTED, CHAT, response_format=Paint).choices[0].message.content
    ).colour


@call
def tool():
    tools, choice = (
        [{"type": "function", "function": {**FUNCTION, "strict": True}}],
        {"type": "function", "function": {"name": "Paint"}},
    )
    # Its vLLM provider drops `strict`, and this model writes valid arguments only under a grammar.
    reply = litellm.completion(f"openai/{MODEL}", CHAT, tools=tools, tool_choice=choice)
    return Paint.model_validate_json(reply.choices[0].message.tool_calls[0].function.arguments).colour


@call
def completion():
    return litellm.text_completion(model=HOSTED, prompt=QUESTION).choices[0].text


@call
def response():
    return litellm.responses(model=f"openai/{MODEL}", input=QUESTION).output[0].content[0].text


@call
def message():
    # Its default length is more than this model's context, and `vllm serve` does not read `x-api-key`.
    options = {"max_tokens": 100, "extra_headers": {"authorization": f"Bearer {os.environ['ANTHROPIC_API_KEY']}"}}
    return litellm.completion(f"anthropic/{MODEL}", CHAT, **options).choices[0].message.content


main()
