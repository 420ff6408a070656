"""An agent's turn: a short tool result after a long history that the stack has served."""

import asyncio
import random
import statistics
from dataclasses import dataclass

from PIL import Image, ImageDraw

from pdserve.tools.bench.targets.target import BenchRecord, Body
from pdserve.tools.bench.workloads.synthetic import words
from scripts import samples
from scripts.compare import serving
from scripts.compare.serving import Figures
from scripts.compare.stack import Stack
from scripts.paced import pace

MESSAGES, HISTORY_TOKENS, NEW_TOKENS, ANSWER_TOKENS = 100, 60_000, 200, 32
# Each measure, the screenshots in its history, and the turns that a round times.
KINDS = {"turn": (0, 5), "screenshots": (20, 3)}
SCREEN = (1280, 720)
TOOL_SECONDS = 0.1

# The chat template puts this many tokens around a message.
_FRAME_TOKENS = 5
_PIXELS_PER_TOKEN = 32 * 32
_LINE_PIXELS = 18


def _screenshot(rng: random.Random) -> Body:
    """A PNG of a window with a bar and lines of text."""
    image = Image.new("RGB", SCREEN, "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, SCREEN[0], 2 * _LINE_PIXELS), fill=tuple(rng.randbytes(3)))
    for top in range(3 * _LINE_PIXELS, SCREEN[1], _LINE_PIXELS):
        draw.text((_LINE_PIXELS, top), words(rng.randrange(4, 32), rng), fill="black", font_size=13)
    return samples.part("image", samples.encoded(image), "image/png")


def text_history(messages: int, tokens: int) -> list[Body]:
    """New messages of the user and the assistant in turn, which come to this many tokens in all."""
    rng, length = random.Random(), tokens // messages - _FRAME_TOKENS
    return [{"role": "assistant" if n % 2 else "user", "content": words(length, rng)} for n in range(messages)]


def tool_result(tokens: int) -> Body:
    """A new message that adds this many tokens to a prompt, with the opening of the answer that follows it."""
    return {"role": "user", "content": words(tokens - 2 * _FRAME_TOKENS, random.Random())}


def history(screenshots: int) -> list[Body]:
    """An agent's history, with the screenshots spread evenly over the user's messages."""
    rng, messages = random.Random(), text_history(MESSAGES, HISTORY_TOKENS)
    for number in range(screenshots):
        message = messages[2 * (number * MESSAGES // 2 // screenshots)]
        message["content"] = [_screenshot(rng), {"type": "text", "text": message["content"]}]
    return messages


@dataclass(frozen=True)
class Agent:
    """One history, which every stack is sent. Each round continues it with new turns."""

    name: str
    messages: list[Body]

    @classmethod
    def of(cls, name: str) -> "Agent":
        return cls(name, history(KINDS[name][0]))

    def engine(self) -> Figures:
        pictures = KINDS[self.name][0] * SCREEN[0] * SCREEN[1] // _PIXELS_PER_TOKEN
        return serving.engine_times(self.name, HISTORY_TOKENS + pictures, NEW_TOKENS) | {
            f"{self.name}_link_ms": 1000 * pace.link_seconds(NEW_TOKENS)
        }

    async def _converse(self, stack: Stack, turns: int) -> list[BenchRecord]:
        target, records = stack.sender.target, []
        payload = target.encode({"messages": self.messages, **stack.options(ANSWER_TOKENS)})
        for _ in range(turns):
            payload = target.extended(payload, [target.encode_message(tool_result(NEW_TOKENS))])
            await asyncio.sleep(TOOL_SECONDS)
            records.append(record := BenchRecord(answer=[]))
            await stack.sender.one(payload, record)
            stack.summed_up([record], ANSWER_TOKENS)
            answer = {"role": "assistant", "content": "".join(record.answer or ())}
            payload = target.extended(payload, [target.encode_message(answer)])
        return records

    async def show(self, stack: Stack) -> None:
        await self._converse(stack, 2)

    async def ask(self, stack: Stack) -> Figures:
        """A round's first turn follows no answer of its own, so it is not timed."""
        records = (await self._converse(stack, 1 + KINDS[self.name][1]))[1:]
        return {
            f"{self.name}_first_token_ms": 1000 * statistics.median(each.chunks[0] - each.sent for each in records),
            f"{self.name}_second_token_ms": 1000 * statistics.median(map(second_token, records)),
            f"{self.name}_prompt_tokens": records[0].prompt_tokens,
        }


def second_token(record: BenchRecord) -> float:
    """The seconds until the second token, which may have come in the first chunk. A paced token is one word."""
    first_piece = next(filter(None, record.answer or ()), "")
    return record.chunks[: 1 if len(first_piece.split()) > 1 else 2][-1] - record.sent
