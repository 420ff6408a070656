from common import MODEL, PICTURE, QUESTION, Paint, call, main
from pydantic_ai import Agent, BinaryContent


@call
async def two_turns_about_a_picture():
    agent = Agent(f"openai:{MODEL}", instructions="Be brief.")
    first = await agent.run([QUESTION, BinaryContent.from_data_uri(PICTURE)])
    return first.output, (await agent.run("Why?", message_history=first.all_messages())).output


@call
async def stream():
    async with Agent(f"openai:{MODEL}").run_stream(QUESTION) as run:
        return await run.get_output()


@call
async def structured():
    return (await Agent(f"openai:{MODEL}", output_type=Paint).run(QUESTION)).output.colour


@call
async def on_chat_completions():
    return (await Agent(f"openai-chat:{MODEL}").run(QUESTION)).output


main()
