"""`pdserve chat`: asks a router one question or holds a conversation, and streams the answers."""

import argparse
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from pdserve.cli import options
from pdserve.cli.callers import connect
from pdserve.client import Conversation, chat
from pdserve.runtime.text import printable, read_bytes
from pdserve_engine.errors import Kind, ServeError, SetupError
from pdserve_proto.v1 import inference_pb2 as pb

_KINDS = {"image": "images", "video": "videos", "audio": "audio"}
_ATTACH = re.compile(rf"/({'|'.join(_KINDS)})(?:\s+(?P<quote>['\"]?)(?P<source>.+)(?P=quote))?")
_HOW = "Ask a question per line. /image, /video or /audio FILE_OR_URL adds media to the next. Ctrl-D ends."

Attachments = dict[str, list[str | bytes]]


def add_arguments(parser: options.CommandParser, command: str) -> None:
    about = f"The user's message, or - for standard input. Without one, it holds a conversation. {_HOW}"
    parser.add_argument("question", metavar="QUESTION", nargs="?", help=about)
    for flag, what in (("--image", "A picture"), ("--video", "A video"), ("--audio", "A recording")):
        parser.add(flag, "FILE_OR_URL", f"{what} to ask about. Repeatable.", action="append", default=[])
    parser.add("--system", "TEXT", "A system message.")
    parser.add("--model", "NAME", "The model, if the router has several.")
    parser.add("--max-tokens", "N", "The longest answer.", options.count)
    parser.add("--temperature", "T", "0 is greedy. The model's own if not given.", options.number(float, 0))
    parser.add_switch("--legs", "Afterwards, show each leg's time and media count.")
    options.add_router_client(parser)


def _source(given: str) -> str | bytes:
    if re.match(r"https?://|data:", given, re.IGNORECASE):
        return given
    try:
        return read_bytes(given)
    except ValueError:
        raise SetupError(f"cannot read {given!r}: that is not a file's name") from None


def _text(given: str) -> str:
    return given.encode(errors="surrogateescape").decode("utf-8-sig", "replace")


def _show(events: Iterable[pb.GenerateResponse], show_legs: bool) -> None:
    show = printable if sys.stdout.isatty() else str
    legs: list[pb.Leg] = []
    for event in events:
        print(printable(event.delta.reasoning), end="", file=sys.stderr, flush=True)
        print(show(event.delta.text), end="", flush=True)
        legs += event.summary.legs
    print(flush=True)
    for leg in legs if show_legs else ():
        role = "prefill" if leg.role == pb.ROLE_PREFILL else "decode"
        encoded = f", and {leg.media_encoded} by encoders" * bool(leg.media_encoded)
        print(f"{role:8}{leg.seconds * 1000:7.0f} ms   media processed: {leg.media_processed}{encoded}", flush=True)


def _lines() -> Iterator[str]:
    prompt = "> " if sys.stdin.isatty() else ""
    print(f"{_HOW}\n{prompt}" if prompt else "", end="", file=sys.stderr, flush=True)
    for line in sys.stdin:
        if line.strip():
            yield _text(line).strip()
        print(prompt, end="", file=sys.stderr, flush=True)


def _converse(conversation: Conversation, media: Attachments, show_legs: bool) -> None:
    """Answers each line of standard input. At a terminal, an error ends only its turn and not the conversation."""
    for line in _lines():
        try:
            if attached := _ATTACH.fullmatch(line):
                if not attached["source"]:
                    raise SetupError(f"give /{attached[1]} a file or a URL")
                media.setdefault(_KINDS[attached[1]], []).append(_source(os.path.expanduser(attached["source"])))
            else:
                attachments, media = media, {}
                _show(conversation.generate(line, timeout=None, **attachments), show_legs)
        except (SetupError, ServeError) as error:
            if not sys.stdin.isatty() or (isinstance(error, ServeError) and error.kind is Kind.UNAUTHENTICATED):
                raise
            print(f"pdserve: {printable(str(error))}", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    media: Attachments = {name: [*map(_source, getattr(args, kind))] for kind, name in _KINDS.items()}
    settings: dict[str, Any] = {"system": args.system and _text(args.system), "model": _text(args.model or "")}
    settings |= {"max_tokens": args.max_tokens, "temperature": args.temperature}
    with connect.client(args) as client:
        if args.question is None:
            _converse(Conversation(client, **settings), media, args.legs)
        else:
            question = _text(sys.stdin.read() if args.question == "-" else args.question)
            settings |= media
            _show(client.generate(chat(question, **settings)), args.legs)
    return 0
