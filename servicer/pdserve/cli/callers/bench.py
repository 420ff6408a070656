"""`pdserve bench`: turns flags into a `BenchConfig`, runs it, and prints, stores or posts the results."""

import argparse
import dataclasses
import functools
import re
import secrets
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlsplit

import msgspec

from pdserve.cli import options
from pdserve.cli.callers import outputs
from pdserve.cli.options import CommandParser, count, number, several
from pdserve.tools.bench import plot, report, results
from pdserve.tools.bench.config import BenchConfig, Step
from pdserve.tools.bench.targets.target import Body
from pdserve.tools.bench.workloads import dataset, trace
from pdserve.tools.bench.workloads.replay import Replay, TooLong
from pdserve.tools.bench.workloads.synthetic import Synthetic
from pdserve_engine.errors import SetupError, flag_of

_LEAST_REQUESTS = 32
_REQUESTS_PER_CALLER = 4
_SECONDS_AT_A_RATE = 10
_LONGEST_SIDE = 16384
_SYNTHETIC = [field.name for field in dataclasses.fields(Synthetic)]
_NEEDS = {"prefixes": "prefix_tokens", "image_size": "images", "video_size": "videos", "video_frames": "videos"}
_ONLY_FOR_A_TRACE = ("speed", "context_tokens", "too_long")
_SET_BY_A_TRACE = ("dataset", *_SYNTHETIC, "output_tokens", "concurrency", "rate")


class _Given(argparse.Action):
    """Notes that a flag was given, so that one with no effect can be refused even at its default value."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, values)
        namespace.given = [*namespace.given, self.dest]


def _size(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,5})[xX\u00d7]([0-9]{1,5})", text)
    if not found or not all(2 <= int(side) <= _LONGEST_SIDE for side in found.groups()):
        raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHT, each from 2 to {_LONGEST_SIDE}")
    return int(found[1]), int(found[2])


def _base_url(text: str) -> str:
    parts = urlsplit(options.url(text))
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise argparse.ArgumentTypeError("the URL is kept in the results, so it takes no password and no query")
    if parts.path.rstrip("/").endswith("/completions"):
        raise argparse.ArgumentTypeError(
            "give the base URL, which usually ends in /v1, and choose the route with --api"
        )
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}"


def _extra_body(text: str) -> Body:
    try:
        body = {name: value for name, value in msgspec.json.decode(text, type=Body).items() if value is not None}
        dataset.check_options(body)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"give a JSON object of request fields ({error})") from None
    if taken := [
        name for name in (*dataset.SET_BY_THE_RUN, *dataset.LENGTH_FIELDS, "prompt", "messages") if name in body
    ]:
        raise argparse.ArgumentTypeError(f"{taken[0]} is set by the run or by another flag")
    return body


def add_arguments(parser: CommandParser, command: str) -> None:
    add = functools.partial(parser.add, action=_Given)
    parser.set_defaults(given=[])
    whole, milliseconds = number(int, 0, 2**20), number(float, 0.001, 1e9)
    add("--url", "URL", "The base URL of an OpenAI endpoint.", _base_url, BenchConfig.endpoint)
    add("--grpc", "HOST:PORT", "Measure a router's gRPC instead.", options.address)
    add("--api", "NAME", "chat or completions.", str, BenchConfig.api, choices=("chat", "completions"))
    add("--model", "NAME", "The model to ask for. The endpoint's first if not given.", str)
    options.add_caller_credentials(parser, "the endpoint")

    add("--dataset", "FILE", "Send the requests in this JSONL file instead of synthetic ones.", Path)
    add("--trace", "FILE", "Replay this trace in Mooncake's format, with its times, lengths and prefixes.", Path)
    text = "Replay the trace this many times as fast. Several values make a sweep."
    add("--speed", "X[,X...]", text, several(number(float, 0.001, 1e6)), "1")
    text = "The context that a trace's prompt and answer must fit in. The endpoint's own if not given."
    add("--context-tokens", "N", text, count)
    text = "If requests of the trace do not fit: refuse to run, cut them, or skip them."
    add("--too-long", "MODE", text, str, Replay.too_long, choices=get_args(TooLong))
    text = "Tokens of text in each prompt, after any prefix."
    add("--input-tokens", "N", text, number(int, 1, 2**22), Synthetic.input_tokens)
    add("--prefix-tokens", "N", "Tokens of shared text at the start of each prompt.", whole, Synthetic.prefix_tokens)
    add("--prefixes", "N", "How many different prefixes take turns.", count, Synthetic.prefixes)
    add("--images", "N", "Pictures in each prompt.", number(int, 0, 1024), Synthetic.images)
    add("--image-size", "WxH", "Their size in pixels.", _size, "{}x{}".format(*Synthetic.image_size))
    add("--videos", "N", "Videos in each prompt.", number(int, 0, 1024), Synthetic.videos)
    add("--video-size", "WxH", "Their size in pixels, both even.", _size, "{}x{}".format(*Synthetic.video_size))
    add("--video-frames", "N", "Their frames, at two a second.", number(int, 1, 2**16), Synthetic.video_frames)
    text = (
        "Send conversations of this many turns, each with the history and a new question. "
        "--concurrency, --rate, --requests and --warm-up then count conversations."
    )
    add("--turns", "N", text, number(int, 1, 1024), Synthetic.turns)
    text = "How many turns, from the first on, bring new pictures and videos."
    add("--media-turns", "N", text, number(int, 1, 1024), Synthetic.media_turns)
    add("--output-tokens", "N", "max_tokens, where a dataset's line sets none.", count, BenchConfig.output_tokens)
    parser.add_switch("--stop-at-eos", "Let answers end early: do not send ignore_eos.")
    add("--extra-body", "JSON", 'Fields to set in every request, as in {"temperature": 0}.', _extra_body)
    text = "Repeats a run's prompts and arrivals. Random if not given, so caches are cold."
    add("--seed", "N", text, number(int, 0, 2**53))

    text = "Requests open at once. Several values make a sweep."
    add("--concurrency", "N[,N...]", text, several(number(int, 1, 2**16)), "1")
    text = "Poisson arrivals per second instead. Several values make a sweep."
    add("--rate", "R[,R...]", text, several(number(float, 0.001, 1e5)))
    text = (
        f"Requests in each step. If not given: a dataset's lines, {_REQUESTS_PER_CALLER} times the concurrency, "
        f"or {_SECONDS_AT_A_RATE} seconds' worth at the rate; for synthetic prompts at least {_LEAST_REQUESTS}. "
        "Of a trace, the first N."
    )
    add("--requests", "N", text, number(int, 1, 10**7))
    add("--warm-up", "N", "Requests sent first, in turn, and left out of the figures.", whole, BenchConfig.warm_up)
    text = "A request that takes longer has failed."
    add("--timeout", "SECONDS", text, number(float, 0.001, 1e6), BenchConfig.timeout_seconds)

    add("--goodput-first-token-ms", "MS", "Goodput counts requests whose first token came within this.", milliseconds)
    text = "Goodput counts requests whose later tokens averaged at most this."
    add("--goodput-per-token-ms", "MS", text, milliseconds)
    add("--goodput-request-ms", "MS", "Goodput counts requests that ended within this.", milliseconds)
    text = "The share of requests, from 0 to 1, that may fail."
    add("--max-failure-rate", "SHARE", text, number(float, 0, 1), BenchConfig.max_failure_rate)

    add("--json", "FILE", "Write the results here.", Path)
    add("--plot", "FILE", "Draw the results here: .png, .svg or .pdf.", Path)
    add("--post", "URL", "Post the results here as JSON. A failed post is a warning.", options.url)
    add("--from-json", "FILE", "Send no load: print, plot or post the results of an earlier run.", Path)


def _refuse_beside(args: argparse.Namespace, name: str, others: Iterable[str]) -> None:
    if name in args.given and (other := next((each for each in others if each in args.given), None)):
        raise SetupError(f"{flag_of(other)} has no effect with {flag_of(name)}: drop one of them")


def _replay(args: argparse.Namespace) -> Replay:
    _refuse_beside(args, "trace", _SET_BY_A_TRACE)
    entries = trace.read(args.trace, args.requests)
    return Replay(path=args.trace, entries=entries, context_tokens=args.context_tokens, too_long=args.too_long)


def _workload(args: argparse.Namespace) -> Synthetic | dataset.Dataset | Replay:
    if args.trace:
        return _replay(args)
    if name := next((each for each in _ONLY_FOR_A_TRACE if each in args.given), None):
        raise SetupError(f"{flag_of(name)} needs --trace")
    _refuse_beside(args, "dataset", _SYNTHETIC if args.rate else [*_SYNTHETIC, "seed"])
    if args.dataset:
        return dataset.read(args.dataset, args.api)
    for name, needed in _NEEDS.items():
        if name in args.given and not getattr(args, needed):
            raise SetupError(f"{flag_of(name)} needs {flag_of(needed)}")
    if args.api != "chat" and (args.images or args.videos):
        raise SetupError("pictures and video need --api chat")
    if args.api != "chat" and args.turns > 1:
        raise SetupError("conversations need --api chat")
    if "media_turns" in args.given and not (args.images or args.videos):
        raise SetupError("--media-turns needs --images or --videos")
    if args.media_turns > args.turns:
        raise SetupError(f"--media-turns {args.media_turns} needs --turns of at least {args.media_turns}")
    if any(side % 2 for side in args.video_size):
        raise SetupError("--video-size must be even on both sides, as H.264 requires")
    return Synthetic(**{name: getattr(args, name) for name in _SYNTHETIC})


def _steps(args: argparse.Namespace, workload: Synthetic | dataset.Dataset | Replay) -> list[Step]:
    if isinstance(workload, Replay):
        return [Step(len(workload.entries), speed=speed) for speed in args.speed]
    _refuse_beside(args, "rate", ["concurrency"])
    fixed = args.requests or (len(workload.bodies) if isinstance(workload, dataset.Dataset) else 0)
    if args.rate:
        return [Step(fixed or max(_LEAST_REQUESTS, round(_SECONDS_AT_A_RATE * r)), rate=r) for r in args.rate]
    if 0 < fixed < max(args.concurrency):
        raise SetupError(f"{fixed} requests cannot keep {max(args.concurrency)} open at once: raise --requests")
    return [Step(fixed or max(_LEAST_REQUESTS, _REQUESTS_PER_CALLER * c), concurrency=c) for c in args.concurrency]


def _config(args: argparse.Namespace) -> BenchConfig:
    _refuse_beside(args, "grpc", ["url"])
    tls, workload = options.client_tls(args) if args.grpc else options.url_tls(args), _workload(args)
    limits = {name: getattr(args, f"goodput_{name}") for name in results.Limits.__struct_fields__}
    return BenchConfig(
        endpoint=args.grpc or args.url,
        grpc=bool(args.grpc),
        api=args.api,
        api_key=options.caller_key(args),
        tls=tls,
        model=args.model and args.model.encode(errors="replace").decode(),
        workload=workload,
        output_tokens=args.output_tokens,
        ignore_eos=not args.stop_at_eos,
        extra_body=args.extra_body or {},
        seed=secrets.randbits(32) if args.seed is None else args.seed,
        steps=_steps(args, workload),
        warm_up=args.warm_up,
        timeout_seconds=args.timeout,
        limits=results.Limits(**limits) if any(limits.values()) else None,
        max_failure_rate=args.max_failure_rate,
    )


def _stored(args: argparse.Namespace) -> results.Results:
    _refuse_beside(
        args, "from_json", (name for name in args.given if name not in ("from_json", "json", "plot", "post"))
    )
    if args.stop_at_eos or args.api_key_file or options.client_tls(args):
        raise SetupError("--from-json sends no requests, and takes only --json, --plot and --post")
    return results.read(args.from_json)


def run(args: argparse.Namespace) -> int:
    import uvloop

    from pdserve.tools.bench.post import post
    from pdserve.tools.bench.run import measure

    outputs.check(args.json, args.plot, (args.dataset, args.trace, args.from_json))
    found = _stored(args) if args.from_json else uvloop.run(measure(_config(args)))
    try:
        with outputs.writing():
            if args.json:
                args.json.write_bytes(results.encode(found))
            if args.plot:
                plot.save(found, args.plot)
    finally:
        report.show(found)
    if args.post and (problem := uvloop.run(post(args.post, results.encode(found)))):
        print(f"pdserve: warning: the results were not posted: {problem}", file=sys.stderr)
    return 0 if found.passed else 1
