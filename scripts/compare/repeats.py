"""First tokens where a stack has seen the media before, and is sent it again in full."""

from dataclasses import dataclass

from pdserve.tools.bench.targets.target import Body
from scripts.compare import footage, new_media, serving
from scripts.compare.serving import Figures
from scripts.compare.stack import Stack

# Each measure, how its item is made, and how many questions a round asks about it.
ITEMS = {"repeated-photo": (new_media.photo, 5), "repeated-video": (footage.video, 1)}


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
