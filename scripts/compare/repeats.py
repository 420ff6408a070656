"""First tokens where a stack has seen the media before, and is sent it again in full."""

import random
from dataclasses import dataclass

from pdserve.tools.bench import figures
from pdserve.tools.bench.load import ConversationScript
from pdserve.tools.bench.targets.target import Body
from pdserve.tools.bench.workloads import media
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import footage, serving
from scripts.compare.serving import Figures, timed
from scripts.compare.stack import Stack

PHOTO_SIZE = (4000, 3000)

_PICTURE_TURNS, _TEXT_TURNS, _ANSWER_TOKENS = 5, 5, 16
_CONVERSATION = Synthetic(input_tokens=16, images=1, turns=_PICTURE_TURNS + _TEXT_TURNS, media_turns=_PICTURE_TURNS)


def _photo() -> Body:
    return {"type": "image_url", "image_url": {"url": media.picture(PHOTO_SIZE, random.Random())}}


# Each measure, how its item is made, and how many questions a round asks about it.
ITEMS = {"repeated-photo": (_photo, 5), "repeated-video": (footage.video, 1)}


@dataclass(frozen=True)
class Repeat:
    """A photo or video that serves every stack and round, since its first showing takes far longer than a repeat."""

    name: str
    part: Body
    questions: int

    @classmethod
    def of(cls, measure: str) -> "Repeat":
        make, questions = ITEMS[measure]
        return cls(measure.replace("-", "_"), make(), questions)

    async def show(self, stack: Stack) -> Figures:
        found = await serving.one_by_one(stack, "shown", [stack.question_about(self.part)])
        # One untimed repeat warms up the path that repeats take.
        await serving.one_by_one(stack, "again", [stack.question_about(self.part)])
        return {f"{self.name}_first_showing_ms": found["shown_first_token_ms"]}

    async def ask(self, stack: Stack) -> Figures:
        payloads = [stack.question_about(self.part) for _ in range(self.questions)]
        return await serving.one_by_one(stack, self.name, payloads)


async def conversation(stack: Stack) -> Figures:
    """Five turns that each bring a new picture, then turns of text. All send the whole history."""
    (opening,) = stack.payloads(_CONVERSATION, _ANSWER_TOKENS, 1)
    questions = [stack.sender.target.encode_message(each) for each in _CONVERSATION.questions(random.Random())]
    records = await stack.sender.at_concurrency([ConversationScript(opening, questions)], 1)
    stack.summed_up(records, _ANSWER_TOKENS)
    mixed, texts = records[1:_PICTURE_TURNS], records[_PICTURE_TURNS:]
    return {
        "conversation_text_first_token_ms": timed(figures.spread(map(figures.first_token, texts))).p50,
        "conversation_picture_first_token_ms": timed(figures.spread(map(figures.first_token, mixed))).p50,
        "conversation_prompt_tokens": texts[0].prompt_tokens,
    }
