"""Made-up prompts."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from pdserve.tools.bench import extras
from pdserve.tools.bench.targets.target import Api, Body
from pdserve.tools.bench.workloads import media

# Each of these words is one token, after a space, in the usual vocabularies. So no tokenizer is needed.
_WORDS = """
    time year people way day man thing world life hand part child eye place work week case point number group
    problem fact water room mother area money story month right study book job word business side kind head house
    friend father power hour game line end member law car city name team minute idea body back face level office
    door health person art war history party result change morning reason girl moment air teacher force food land
    good new first last long great little own other old big high small large next early young few public same able
    make know take see come think look want give use find tell ask seem feel try leave call keep help turn start
"""


@dataclass(frozen=True, kw_only=True)
class Synthetic:
    input_tokens: int = 256
    """The length of each request's own text, after any shared prefix."""
    prefix_tokens: int = 0
    prefixes: int = 1
    images: int = 0
    image_size: media.Size = (1920, 1080)
    videos: int = 0
    video_size: media.Size = (640, 360)
    video_frames: int = 16
    turns: int = 1
    media_turns: int = 1
    """How many turns, from the first on, bring new pictures and videos."""

    def __post_init__(self) -> None:
        if self.images:
            extras.require("--images", "PIL")
        if self.videos:
            extras.require("--videos", "PIL", "av")

    def prompts(self, api: Api, rng: random.Random) -> Iterator[Body]:
        """Yields prompts without end, of which only the prefixes repeat. In a conversation, each is a first turn."""
        for prefix in itertools.cycle(words(self.prefix_tokens, rng) for _ in range(self.prefixes)):
            message = self._message(prefix, rng, with_media=api == "chat")
            yield {"messages": [message]} if api == "chat" else {"prompt": message["content"]}

    def questions(self, rng: random.Random) -> list[Body]:
        """The user's messages for the later turns of one conversation."""
        return [self._message("", rng, with_media=turn < self.media_turns) for turn in range(1, self.turns)]

    def _message(self, prefix: str, rng: random.Random, with_media: bool) -> Body:
        own = words(self.input_tokens, rng)
        if with_media and (self.images or self.videos):
            return {"role": "user", "content": [*([_text(prefix)] if prefix else []), *self._media(rng), _text(own)]}
        return {"role": "user", "content": f"{prefix} {own}".lstrip()}

    def _media(self, rng: random.Random) -> Iterator[Body]:
        for _ in range(self.images):
            yield {"type": "image_url", "image_url": {"url": media.picture(self.image_size, rng)}}
        for _ in range(self.videos):
            yield {"type": "video_url", "video_url": {"url": media.video(self.video_size, self.video_frames, rng)}}


def _text(text: str) -> Body:
    return {"type": "text", "text": text}


def words(count: int, rng: random.Random) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=count))
