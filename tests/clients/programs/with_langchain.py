from common import MODEL, PICTURE_CHAT, QUESTION, Paint, call, main
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI, OpenAI

chat = ChatOpenAI(model=MODEL)


@call
def about_a_picture():
    reply = chat.invoke(PICTURE_CHAT)
    return reply.text, reply.usage_metadata["total_tokens"]


@call
def stream():
    return "".join(chunk.text for chunk in chat.stream(QUESTION))


@call
def structured():
    return chat.with_structured_output(Paint).invoke(QUESTION).colour


@call
def tool():
    return chat.bind_tools([Paint], tool_choice="Paint", strict=True).invoke(QUESTION).tool_calls[0]["args"]


@call
def batch_of_completions():
    return OpenAI(model=MODEL, seed=1).batch([QUESTION, "Once upon a time"])


@call
def stream_of_messages():
    return "".join(chunk.text for chunk in ChatAnthropic(model=MODEL).stream(QUESTION))


main()
