from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool
from common import MODEL, QUESTION, Paint, call, main


@call
async def structured_run():
    agent = Agent(name="painter", instructions="Be brief.", model=MODEL, output_type=Paint)
    return (await Runner.run(agent, QUESTION)).final_output.colour


@call
async def streamed_run_with_a_tool():
    painted = []

    @function_tool
    def paint(colour: Literal["red", "blue"]) -> str:
        """Paints the sky."""
        painted.append(colour)
        return "done"

    agent = Agent(name="painter", model=MODEL, tools=[paint], model_settings=ModelSettings(tool_choice="paint"))
    run = Runner.run_streamed(agent, QUESTION)
    items = [event.name async for event in run.stream_events() if event.type == "run_item_stream_event"]
    return painted[0], items, run.final_output


@call
async def two_turns():
    agent = Agent(name="painter", model=MODEL)
    first = await Runner.run(agent, QUESTION)
    second = await Runner.run(agent, [*first.to_input_list(), {"role": "user", "content": "Why?"}])
    return first.final_output, second.final_output


main()
