import openai
from common import CHAT, FUNCTION, MODEL, PICTURE, PICTURE_CHAT, QUESTION, Paint, call, main

client = openai.OpenAI()


@call
def models():
    return [model.id for model in client.models.list()]


@call
def completion():
    return client.completions.create(model=MODEL, prompt=QUESTION).choices[0].text


@call
def chat_about_a_picture():
    reply = client.chat.completions.create(model=MODEL, messages=PICTURE_CHAT)
    return reply.choices[0].message.content, reply.usage.total_tokens


@call
def chat_stream():
    return "".join(
        chunk.choices[0].delta.content or ""
        for chunk in client.chat.completions.create(model=MODEL, messages=CHAT, stream=True)
    )


@call
def chat_stream_parsed():
    with client.chat.completions.stream(model=MODEL, messages=CHAT, response_format=Paint) as stream:
        return stream.get_final_completion().choices[0].message.parsed.colour


@call
def chat_tool_and_its_result():
    tools, choice = [openai.pydantic_function_tool(Paint)], {"type": "function", "function": {"name": "Paint"}}
    message = (
        client.chat.completions.create(model=MODEL, messages=CHAT, tools=tools, tool_choice=choice).choices[0].message
    )
    history = [*CHAT, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "done"}]
    reply = client.chat.completions.create(model=MODEL, messages=history, tools=tools)
    return Paint.model_validate_json(message.tool_calls[0].function.arguments).colour, reply.choices[0].message.content


@call
def response_about_a_picture():
    content = [
        {"type": "input_image", "image_url": PICTURE, "detail": "auto"},
        {"type": "input_text", "text": QUESTION},
    ]
    reply = client.responses.create(model=MODEL, instructions="Be brief.", input=[{"role": "user", "content": content}])
    return reply.output_text, reply.status, reply.usage.total_tokens


@call
def response_stream_parsed():
    with client.responses.stream(model=MODEL, input=QUESTION, text_format=Paint) as stream:
        return stream.get_final_response().output_parsed.colour


@call
def response_tool_and_its_result():
    tools, choice = [{"type": "function", "strict": True, **FUNCTION}], {"type": "function", "name": "Paint"}
    made = client.responses.create(model=MODEL, input=CHAT, tools=tools, tool_choice=choice).output[-1]
    history = [*CHAT, made, {"type": "function_call_output", "call_id": made.call_id, "output": "done"}]
    reply = client.responses.create(model=MODEL, input=history, tools=tools)
    return Paint.model_validate_json(made.arguments).colour, reply.output_text


@call
def unknown_model():
    try:
        client.chat.completions.create(model="other", messages=CHAT)
    except openai.NotFoundError as error:
        return error.status_code


main()
