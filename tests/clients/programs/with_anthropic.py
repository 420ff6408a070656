import anthropic
from common import CHAT, FUNCTION, MODEL, PICTURE, QUESTION, call, main

client = anthropic.Anthropic()
ASK = {"model": MODEL, "max_tokens": 200}
TOOLS = [
    {"name": "Paint", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"], "strict": True}
]


def summary(message):
    blocks = [block.text if block.type == "text" else block.input for block in message.content]
    return blocks, message.stop_reason, message.usage.output_tokens


@call
def message_about_a_picture():
    source = {"type": "base64", "media_type": "image/png", "data": PICTURE.partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    return summary(client.messages.create(**ASK, system="Be brief.", messages=[{"role": "user", "content": content}]))


@call
def stream():
    with client.messages.stream(**ASK, messages=CHAT) as events:
        return "".join(events.text_stream), summary(events.get_final_message())


@call
def streamed_tool_and_its_result():
    with client.messages.stream(
        **ASK, messages=CHAT, tools=TOOLS, tool_choice={"type": "tool", "name": "Paint"}
    ) as events:
        message = events.get_final_message()
    made = next(block for block in message.content if block.type == "tool_use")
    result = {"type": "tool_result", "tool_use_id": made.id, "content": "done"}
    history = [*CHAT, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    return made.input, summary(client.messages.create(**ASK, messages=history, tools=TOOLS))


@call
def count_tokens():
    return client.messages.count_tokens(model=MODEL, messages=CHAT, tools=TOOLS).input_tokens


@call
def unknown_model():
    try:
        client.messages.create(model="other", max_tokens=1, messages=CHAT)
    except anthropic.NotFoundError as error:
        return error.status_code


main()
