"""`pdserve plan`: turns flags into a workload and a model of a worker, and rates each layout with them."""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import signal
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from pdserve.cli import options
from pdserve.cli.callers import connect, outputs
from pdserve.cli.options import CommandParser, count, number, several
from pdserve.contract.capacity import footprint_of
from pdserve.contract.speeds import Speeds
from pdserve.router.config import RouterConfig
from pdserve.tools.bench.workloads import trace
from pdserve.tools.plan import capacity, report
from pdserve.tools.plan.caches import Tier
from pdserve.tools.plan.engine import Machine
from pdserve.tools.plan.simulate import FleetLayout, GoodputLimits
from pdserve.tools.plan.workload import PlannedRequest, Workload
from pdserve_engine.errors import SetupError, flag_of
from pdserve_proto.v1 import inference_pb2 as pb
from pdserve_proto.v1 import router_pb2

_MOST_SPLITS = 15
_LEAST_REQUESTS, _REQUESTS_PER_CALLER, _SECONDS_AT_A_RATE = 500, 10, 60
_MOST_REQUESTS = 10**6
# Each figure of `Speeds`: its flag's text, and the role that measures it best.
_SPEEDS = {
    "prompt": ("What a prompt takes, whatever its length.", pb.ROLE_PREFILL),
    "prompt_token": ("What each prompt token that is not cached adds.", pb.ROLE_PREFILL),
    "media": ("What each media item adds in the engine, besides its tokens.", pb.ROLE_PREFILL),
    "render": ("What it takes to decode and process a media item.", pb.ROLE_PREFILL),
    "step": ("What a step takes that adds a token to every stream.", pb.ROLE_DECODE),
    "step_sequence": ("What each stream adds to a step.", pb.ROLE_DECODE),
    "handoff": ("From decode's getting a hand-off to its first token.", pb.ROLE_DECODE),
}
_SIZES = ("kv_tokens", "max_sequences", "step_tokens")
_TIERS = {"ram": "in RAM", "disk": "on disk"}
_OF_A_MIX = ("prompt_tokens", "output_tokens", "media", "callers", "rate")


def add_arguments(parser: CommandParser, command: str) -> None:
    add = parser.add
    milliseconds = number(float, 0.001, 1e9)
    add("--workers", "N", "How many workers there are, of all roles together.", number(int, 2, 1024), required=True)
    text = f"Try these numbers of prefill workers. If not given: each, or {_MOST_SPLITS} that are evenly spread."
    add("--prefill", "N[,N...]", text, several(count))
    add("--encoders", "N", "So many of the workers are encoders, in every layout but that of plain servers.", count)
    add("--routers", "N", "How many routers share the workers.", number(int, 1, 64), default=1)

    add("--trace", "FILE", "Serve this trace in Mooncake's format.", Path)
    add("--speed", "X", "Serve the trace this many times as fast.", number(float, 0.001, 1e6))
    text = "Instead of a trace: prompts of this many tokens, the media's included. Several values take turns."
    add("--prompt-tokens", "N[,N...]", text, several(number(int, 1, 2**24)))
    add("--output-tokens", "N[,N...]", "The length of each kind's answers.", several(number(int, 1, 2**24)))
    add("--media", "N[,N...]", "The new media items in each kind's prompts.", several(number(int, 0, 1024)))
    add("--callers", "N", "Each of these sends a request when its last has ended.", number(int, 1, 2**16))
    add("--rate", "R", "Poisson arrivals per second instead.", number(float, 0.001, 1e5))
    text = "How many requests to serve. If not given: the whole trace, or enough of a mix for a steady load."
    add("--requests", "N", text, number(int, 1, _MOST_REQUESTS))

    add("--router", "HOST:PORT", "Take the workers' speeds and sizes from this router's gRPC.", options.address)
    options.add_caller_credentials(parser)
    add("--model", "NAME", "Which of the router's models, if it has several.", str)
    for name, (text, _) in _SPEEDS.items():
        add(f"{flag_of(name)}-ms", "MS", text, number(float, 0, 1e6))
    fallback = "With no --router, the default is {:,}.".format
    add("--kv-tokens", "N", f"A worker's KV cache. {fallback(Machine.kv_tokens)}", number(int, 16, 2**35))
    add("--max-sequences", "N", f"The streams that it runs at once. {fallback(Machine.max_sequences)}", count)
    text = "The prompt tokens in one step, or 0 for whole prompts. If not given, it is tuned for each layout."
    add("--step-tokens", "N", text, number(int, 0, 2**30))

    for name, place in _TIERS.items():
        add(f"--{name}-tokens", "N", f"The KV that a worker keeps {place}.", number(int, 0, 2**45))
        add(f"--{name}-token-ms", "MS", "What loading a token from there takes.", number(float, 1e-6, 1e6))
    parser.add_switch("--shared-disk", "All the workers share one folder of that size.")

    text = "Goodput counts requests whose first token came within this."
    add("--goodput-first-token-ms", "MS", text, milliseconds, default=2000)
    text = "Goodput counts requests with no longer gap between tokens, and `auto` keeps to it."
    add("--token-gap-ms", "MS", text, milliseconds, default=RouterConfig.token_gap_ms)
    add("--json", "FILE", "Write the predictions here.", Path)
    add("--plot", "FILE", "Draw them here: .png, .svg or .pdf.", Path)


def _workload(args: argparse.Namespace) -> Workload:
    if not args.trace:
        return _mix(args)
    if name := next((name for name in _OF_A_MIX if getattr(args, name) is not None), None):
        raise SetupError(f"{flag_of(name)} has no effect with --trace: drop one of them")
    return Workload.replaying(trace.read(args.trace, args.requests), args.speed or 1)


def _mix(args: argparse.Namespace) -> Workload:
    if args.speed:
        raise SetupError("--speed needs --trace")
    if not (args.prompt_tokens and args.output_tokens) or bool(args.callers) == bool(args.rate):
        raise SetupError("give --trace, or else --prompt-tokens, --output-tokens and one of --callers and --rate")
    columns = (args.prompt_tokens, args.output_tokens, args.media or [0])
    kinds = max(map(len, columns))
    if any(len(column) not in (1, kinds) for column in columns):
        raise SetupError("--prompt-tokens, --output-tokens and --media take one value each, or equally many")
    enough = _REQUESTS_PER_CALLER * args.callers if args.callers else round(_SECONDS_AT_A_RATE * args.rate)
    total = args.requests or min(max(_LEAST_REQUESTS, enough), _MOST_REQUESTS)
    requests = [
        PlannedRequest.unique(place, *(column[place % len(column)] for column in columns)) for place in range(total)
    ]
    if args.rate:
        return Workload.at_rate(requests, args.rate)
    if total < 3 * args.callers:
        raise SetupError(f"{args.callers} callers need --requests of at least {3 * args.callers} for a steady load")
    return Workload(requests, callers=args.callers, is_mix=True)


def _members(args: argparse.Namespace) -> Sequence[router_pb2.Member]:
    if not args.router:
        if args.model or args.api_key_file or options.client_tls(args):
            raise SetupError("--model, --api-key-file and the TLS flags need --router")
        return ()
    with connect.client(args) as client:
        members = [member for member in client.workers() if member.HasField("status")]
    members = [member for member in members if member.role != pb.ROLE_ENCODE]
    if args.model:
        members = [member for member in members if args.model in member.info.model_names]
    models = sorted({member.info.model_names[0] for member in members})
    if not models:
        raise SetupError(f"the router at {args.router} has no workers" + f" of {args.model!r}" * bool(args.model))
    if len(models) > 1:
        raise SetupError(f"the router has several models, so give --model: {', '.join(map(repr, models))}")
    return members


def _reported(members: Sequence[router_pb2.Member], name: str, role: pb.Role) -> float | None:
    having = [member for member in members if getattr(member.status.speeds, name)]
    best = [member for member in having if member.role == role] or having
    return statistics.median(getattr(member.status.speeds, name) for member in best) if best else None


def _tier(args: argparse.Namespace, name: str, members: Sequence[router_pb2.Member]) -> Tier | None:
    found = [tier for member in members for tier in member.status.tiers if tier.name == name]
    timed, ids = [tier.token_seconds for tier in found if tier.token_seconds], {tier.id for tier in found}
    tokens, stated = getattr(args, f"{name}_tokens"), getattr(args, f"{name}_token_ms")
    shared = name == "disk" and args.shared_disk
    if not (tokens := max((tier.size_tokens for tier in found), default=0) if tokens is None else tokens):
        if stated or shared:
            raise SetupError(f"{f'--{name}-token-ms' if stated else '--shared-disk'} needs --{name}-tokens")
        return None
    if not (stated or timed):
        raise SetupError(f"what a load takes is not known: give --{name}-token-ms, or --{name}-tokens 0")
    seconds = stated / 1000 if stated else statistics.median(timed)
    return Tier(name, tokens, seconds, shared or (len(found) > len(ids) == 1 and all(ids)))


def _machine(args: argparse.Namespace, workload: Workload) -> Machine:
    """Builds the model of a worker from the flags, and from what the fleet reports where no flag is given."""
    members, seconds = _members(args), {}
    needed = {"prompt_token", "step", *(["media"] if any(request.media for request in workload.requests) else [])}
    for name, (_, role) in _SPEEDS.items():
        stated = getattr(args, f"{name}_ms")
        figure = _reported(members, f"{name}_seconds", role) if stated is None else stated / 1000
        if figure is None and name in needed:
            other = "first send the fleet traffic of this kind, for it to time" if members else "--router"
            raise SetupError(f"the workers' speeds are not known: give {flag_of(name)}-ms, or {other}")
        seconds[f"{name}_seconds"] = figure or 0.0
    if not seconds["step_seconds"]:
        raise SetupError("--step-ms must be above 0")
    machine = Machine(Speeds(**seconds))
    if members:
        info = max(members, key=lambda member: member.role == pb.ROLE_DECODE).info
        machine = Machine(
            machine.speeds,
            info.kv_tokens,
            info.max_sequences // info.ranks,
            info.step_tokens,
            info.kv_block_size,
            msgspec.structs.replace(footprint_of(info), block_bytes=0),  # The hand-off's time stands for the link.
        )
    sizes = {name: getattr(args, name) for name in _SIZES if getattr(args, name) is not None}
    return dataclasses.replace(machine, **sizes, tiers=(*filter(None, (_tier(args, n, members) for n in _TIERS)),))


def _layouts(args: argparse.Namespace) -> list[FleetLayout]:
    if (total := args.workers - (encoders := args.encoders or 0)) < 2:
        raise SetupError(f"--encoders {encoders} leaves fewer than 2 of {args.workers} workers for prefill and decode")
    spread = [max(1, total * place // (_MOST_SPLITS + 1)) for place in range(1, _MOST_SPLITS + 1)]
    if (splits := sorted(set(args.prefill or spread)))[-1] >= total:
        raise SetupError(f"--prefill {splits[-1]} leaves none of {total} workers for decode")
    ours = [FleetLayout(n, total - n, placement, encoders) for n in splits for placement in ("split", "auto")]
    return [FleetLayout(0, args.workers, "plain"), *ours]


def run(args: argparse.Namespace) -> int:
    outputs.check(args.json, args.plot, [args.trace])
    layouts, workload = _layouts(args), _workload(args)
    machine, limits = _machine(args, workload), GoodputLimits(args.goodput_first_token_ms, args.token_gap_ms)
    if args.encoders and not any(request.media for request in workload.requests):
        raise SetupError("--encoders has no effect without --media")
    longest = max(request.prompt_tokens + request.output_tokens for request in workload.requests)
    if machine.footprint.held(longest) > machine.blocks:
        raise SetupError(f"a request of {longest:,} tokens does not fit in {machine.kv_tokens:,} (--kv-tokens)")
    if args.trace and len(workload.requests) < capacity.TRY_REQUESTS:
        problem = f"a trace of under {capacity.TRY_REQUESTS} requests makes the sustained loads come out too high"
        print(f"pdserve: warning: {problem}", file=sys.stderr)
    # A fleet that computes whole prompts has no step size to tune.
    tune = args.step_tokens is None and bool(machine.step_tokens)
    rate = functools.partial(capacity.rate, workload, machine=machine, limits=limits, routers=args.routers, tune=tune)
    processes, found = min(len(layouts), len(os.sched_getaffinity(0))), list[capacity.Rating]()
    print(f"Finding the highest load that each of {len(layouts)} layouts sustains", file=sys.stderr, flush=True)
    with multiprocessing.get_context("spawn").Pool(processes, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        for each in pool.imap(rate, layouts):
            found.append(each)
            done = f"{len(found)}/{len(layouts)}  {each}: {each.sustained_requests_per_second:.3g} requests a second"
            print(done, file=sys.stderr, flush=True)
    load = args.rate or workload.rate
    recommended = capacity.recommend(found, load)
    plan = report.PlanReport(
        worker=machine, limits=limits, offered_requests_per_second=load, layouts=found, recommended=recommended
    )
    report.show(plan)
    with outputs.writing():
        if args.json:
            args.json.write_bytes(msgspec.json.format(msgspec.json.encode(plan)) + b"\n")
        if args.plot:
            report.draw(plan, args.plot)
    return 0
