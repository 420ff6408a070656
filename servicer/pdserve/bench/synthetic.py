"""Made-up prompts."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from pdserve.bench import extras, media
from pdserve.bench.target import Api, Body

# Common enough to be one token each, after a space, in the usual vocabularies. So no tokenizer is needed.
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
    """Of each request's own text, after any shared prefix."""
    prefix_tokens: int = 0
    prefixes: int = 1
    images: int = 0
    image_size: media.Size = (1920, 1080)
    videos: int = 0
    video_size: media.Size = (640, 360)
    video_frames: int = 16

    def __post_init__(self) -> None:
        if self.images:
            extras.require("--images", "PIL")
        if self.videos:
            extras.require("--videos", "PIL", "av")

    def prompts(self, api: Api, rng: random.Random) -> Iterator[Body]:
        """Endless. Only the prefixes repeat."""
        vocabulary = _WORDS.split()

        def words(count: int) -> str:
            return " ".join(rng.choices(vocabulary, k=count))

        for prefix in itertools.cycle(words(self.prefix_tokens) for _ in range(self.prefixes)):
            own = words(self.input_tokens)
            if api == "chat" and (self.images or self.videos):
                parts = [*([_text(prefix)] if prefix else []), *self._media(rng), _text(own)]
                yield {"messages": [{"role": "user", "content": parts}]}
            else:
                text = f"{prefix} {own}".lstrip()
                yield {"messages": [{"role": "user", "content": text}]} if api == "chat" else {"prompt": text}

    def _media(self, rng: random.Random) -> Iterator[Body]:
        for _ in range(self.images):
            yield {"type": "image_url", "image_url": {"url": media.picture(self.image_size, rng)}}
        for _ in range(self.videos):
            yield {"type": "video_url", "video_url": {"url": media.video(self.video_size, self.video_frames, rng)}}


def _text(text: str) -> Body:
    return {"type": "text", "text": text}
