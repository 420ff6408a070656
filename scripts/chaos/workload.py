"""The requests of a chaos run, and what becomes of each."""

import asyncio
import json
import random
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp

from scripts.reference import Expected
from scripts.samples import part, picture, user, video

_WORDS = {"type": "array", "items": {"enum": ["red", "green", "blue", "안녕"]}, "minItems": 12}


@dataclass(frozen=True)
class Case:
    body: dict[str, Any]
    expected: list[Expected]
    text: list[str]


def _route(body: dict[str, Any]) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def _body(rng: random.Random, real: bool) -> dict[str, Any]:
    """The scripted engine takes any bytes as media, and has bytes for tokens."""

    def image() -> dict[str, Any]:
        if not real:
            return part("image", rng.randbytes(rng.choice([100, 1000, 100_000])))
        return part("image", picture(rng.randrange(1000), rng.randrange(64, 900), rng.randrange(64, 700)))

    question = "Describe it. " * rng.randrange(1, 40)
    length = rng.choice([1, 127, 128, 129, 256, rng.randrange(2, 1500)])
    prompt: dict[str, Any] = rng.choice(
        [
            {"prompt": [rng.randrange(100, 49000 if real else 256) for _ in range(length)]},
            {"messages": user(question)},
            {"messages": user(question, image())},
            {"messages": user(question, image(), image())},
            {
                "messages": user(
                    question, part("video", video(rng.randrange(1000)) if real else rng.randbytes(100)), image()
                )
            },
        ]
    )
    sampling: dict[str, Any] = rng.choice(
        [
            {},
            {},
            {"stop": ["ing ", "ss"]},
            {"temperature": 1, "seed": rng.randrange(1000)},
            {"temperature": 1, "seed": rng.randrange(1000), "n": 2},
            {"frequency_penalty": 1},
            {"response_format": {"type": "json_schema", "json_schema": {"name": "words", "schema": _WORDS}}},
        ]
    )
    most = rng.choice([1, 8, 32, 64, 200] if real else [1, 4, 8, 16, 48])
    return {**prompt, "temperature": 0, "max_tokens": most, "return_token_ids": True, **sampling}


def _text(choice: dict[str, Any]) -> str:
    return str(choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or "")


async def make_cases(
    session: aiohttp.ClientSession, single_url: str, rng: random.Random, count: int, real: bool
) -> list[Case]:
    slots = asyncio.Semaphore(16)

    async def answer(body: dict[str, Any]) -> Case:
        async with slots, session.post(single_url + _route(body), json=Expected.body(body)) as response:
            response.raise_for_status()
            choices = (await response.json())["choices"]
        return Case(body, list(map(Expected.from_choice, choices)), list(map(_text, choices)))

    return await asyncio.gather(*(answer(_body(rng, real)) for _ in range(count)))


async def _chunks(response: aiohttp.ClientResponse) -> AsyncIterator[Any]:
    if response.content_type != "text/event-stream":
        yield await response.json()
        yield "[DONE]"
        return
    async for line in response.content:
        if data := line.removeprefix(b"data: ").strip():
            yield "[DONE]" if data == b"[DONE]" else json.loads(data)


async def _ask(session: aiohttp.ClientSession, url: str, case: Case, extras: dict[str, Any]) -> str:
    tokens: list[list[int]] = [[] for _ in case.expected]
    texts, chunk = [""] * len(tokens), None
    async with session.post(url + _route(case.body), json=case.body | extras) as response:
        async for chunk in _chunks(response):
            if "error" in chunk:
                if chunk["error"]["type"] == "MediaUnknownError" and response.status == 400:
                    return "miss"
                return f"lost: {chunk['error']['message']}"
            for choice in chunk["choices"] if chunk != "[DONE]" else ():
                tokens[choice["index"]] += choice.get("token_ids", [])
                texts[choice["index"]] += _text(choice)
    if chunk != "[DONE]":
        return "lost: the stream was cut short"
    verdicts = {expected.judge(ours) for expected, ours in zip(case.expected, tokens, strict=True)}
    if "wrong" in verdicts or (verdicts == {"same"} and texts != case.text):
        return "wrong"
    return "tie" if "tie" in verdicts else "right"


async def send(session: aiohttp.ClientSession, url: str, case: Case, rng: random.Random, **fields: Any) -> str:
    """Returns "right", "tie", "wrong", "miss", "cancelled", or "lost" with its cause. `fields` replace the case's."""
    # Half of the requests share the prefix caches, where a poisoned block would show. The rest move all of their KV.
    extras: dict[str, Any] = {"stream": rng.random() < 0.7, "cache_salt": rng.choice([None, rng.randbytes(8).hex()])}
    extras["priority"] = rng.choice([-1, 0, 0, 1])
    patience = rng.random() ** 3 * 2 if rng.random() < 0.15 else None
    try:
        async with asyncio.timeout(patience) as cancelling:
            return await _ask(session, url, case, extras | fields)
    except (aiohttp.ClientError, TimeoutError) as error:
        return "cancelled" if cancelling.expired() else f"lost: {error!r}"
