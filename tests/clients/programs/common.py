"""What the programs share. They run in the clients' own environment, which has no pdserve."""

import asyncio
import inspect
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Literal

import pydantic

MODEL = "tiny"
QUESTION = "What colour is the sky over Zürich?"
PICTURE = os.environ["PICTURE"]
CHAT = [{"role": "user", "content": QUESTION}]
PICTURE_CHAT = [
    {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": PICTURE}}, {"type": "text", "text": QUESTION}],
    }
]

_calls = []


class Paint(pydantic.BaseModel):
    """Paints the sky."""

    model_config = pydantic.ConfigDict(extra="forbid")
    colour: Literal["red", "blue"]


FUNCTION = {"name": "Paint", "description": Paint.__doc__, "parameters": Paint.model_json_schema()}


def _stay_on_loopback(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"the tests do not reach {host}")


sys.addaudithook(_stay_on_loopback)


def call(function):
    """Marks a function whose result has to be the same from both servers."""
    _calls.append(function)
    return function


def main():
    """Makes every call, and writes the results to the file that is named. Fails if any call does."""
    results = {}
    with asyncio.Runner() as runner:
        for function in _calls:
            try:
                result = function()
                results[function.__name__] = runner.run(result) if inspect.iscoroutine(result) else result
            except Exception:  # noqa: BLE001  One run shows every failure.
                print(f"{function.__name__} failed against {os.environ['OPENAI_BASE_URL']}", file=sys.stderr)
                traceback.print_exc(limit=-3)
    Path(sys.argv[1]).write_text(json.dumps(results))
    sys.exit(len(results) < len(_calls))
