"""Prompts from a JSONL file."""

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from pdserve.tools.bench.targets.target import Api, Body
from pdserve.tools.bench.workloads import jsonl

SET_BY_THE_RUN = ("model", "stream", "stream_options")
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")


@dataclass(frozen=True)
class Dataset:
    path: Path
    bodies: Sequence[Body]

    def prompts(self, api: Api, rng: random.Random) -> Iterator[Body]:
        """Yields the file's requests in order, and starts again at its end."""
        return itertools.cycle(self.bodies)


def read(path: Path, api: Api) -> Dataset:
    return Dataset(path, jsonl.read(path, lambda value: _body(value, api), '{"prompt": "Hello"}'))


def check_options(body: Body) -> None:
    """Raises `ValueError` for options that the figures cannot describe."""
    if body.get("n", 1) != 1:
        raise ValueError("n must be 1: the chunks of several choices would be timed as one stream")
    for name in LENGTH_FIELDS:
        if name in body and (type(body[name]) is not int or body[name] < 1):
            raise ValueError(f"{name} must be a whole number of at least 1, not {json.dumps(body[name])[:40]}")


def _body(value: Body, api: Api) -> Body:
    given = value["body"] if isinstance(value.get("body"), dict) else value
    body = {name: item for name, item in given.items() if item is not None and name not in SET_BY_THE_RUN}
    for name in LENGTH_FIELDS:
        # pandas writes a column of whole numbers as floats once it has a gap.
        if isinstance(length := body.get(name), float) and length.is_integer():
            body[name] = int(length)
    check_options(body)
    if ("prompt" in body) == ("messages" in body):
        raise ValueError(f'give either "prompt" or "messages"; this line has {json.dumps([*body])[:120]}')
    if "messages" in body:
        messages = body["messages"]
        if api != "chat":
            raise ValueError('"messages" needs --api chat')
        if not (messages and isinstance(messages, list) and all(isinstance(m, dict) and "role" in m for m in messages)):
            raise ValueError('"messages" must be a list of objects that each have a "role"')
    elif not (prompt := body["prompt"]) or not (isinstance(prompt, str) or _is_token_ids(prompt)):
        raise ValueError('"prompt" must be text or a list of token ids, and not empty')
    elif api == "chat":
        if not isinstance(prompt, str):
            raise ValueError("token ids need --api completions")
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    try:
        msgspec.json.encode(body)
    except UnicodeEncodeError:
        raise ValueError("a string holds half of a surrogate pair") from None
    return body


def _is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(type(item) is int for item in prompt)
