"""`pdserve chat`."""

import argparse
import re
import sys
from pathlib import Path

from pdserve.cli import connect, options
from pdserve.cli.options import add
from pdserve.client import chat
from pdserve.text import printable
from pdserve_engine.errors import SetupError
from pdserve_proto.v1 import inference_pb2 as pb


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument("question", metavar="QUESTION", help="The user's message, or - for standard input.")
    for flag, what in (("--image", "A picture"), ("--video", "A video"), ("--audio", "A recording")):
        add(parser, flag, "FILE_OR_URL", f"{what} to ask about. Repeatable.", action="append", default=[])
    add(parser, "--system", "TEXT", "A system message.")
    add(parser, "--model", "NAME", "The model, if the router has several.")
    add(parser, "--max-tokens", "N", "The longest answer.", type=options.count)
    add(parser, "--temperature", "T", "0 is greedy. The model's own if not given.", type=options.number(float, 0))
    parser.add_argument("--legs", action="store_true", help="Afterwards, show each leg's time and media count.")
    options.add_router_client(parser)


def _source(given: str) -> str | bytes:
    if re.match(r"https?://|data:", given, re.IGNORECASE):
        return given
    try:
        return Path(given).read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {given}: {error.strerror}") from None


def _text(given: str) -> str:
    return given.encode(errors="surrogateescape").decode("utf-8-sig", "replace")


def run(args: argparse.Namespace) -> int:
    request = chat(
        _text(sys.stdin.read() if args.question == "-" else args.question),
        images=map(_source, args.image),
        videos=map(_source, args.video),
        audio=map(_source, args.audio),
        system=args.system and _text(args.system),
        max_tokens=args.max_tokens,
        temperature=args.temperature,
    )
    request.model = _text(args.model or "")
    show = printable if sys.stdout.isatty() else str
    legs: list[pb.Leg] = []
    with connect.client(args) as client:
        for event in client.generate(request):
            print(printable(event.delta.reasoning), end="", file=sys.stderr, flush=True)
            print(show(event.delta.text), end="", flush=True)
            legs += event.summary.legs
    print()
    for leg in legs if args.legs else ():
        role = "prefill" if leg.role == pb.ROLE_PREFILL else "decode"
        print(f"{role:8}{leg.seconds * 1000:7.0f} ms   media processed: {leg.media_processed}")
    return 0
