"""Reads the command line of `make bench`, runs the comparison and reports it."""

import argparse
import asyncio
import os
import signal
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import uvloop

from pdserve.cli import launch_line, options
from pdserve.tools.bench.workloads import trace
from pdserve_engine.errors import SetupError
from pdserve_engine.process import device
from scripts import models
from scripts.compare import namespace, peers, report
from scripts.compare.config import (
    AUTO,
    DYNAMO,
    HEADLINE,
    MEASURES,
    NEED_A_GPUS_PACE,
    ONLY_PACED,
    OURS,
    RUST,
    STACKS,
    WITHOUT_MODEL,
    Config,
)
from scripts.compare.run import Run
from scripts.compare.samples import Samples
from scripts.compare.stack import Failed
from scripts.paced import launch


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return [name for name in known if name in text.split(",")]

    return parse


def parse(argv: Sequence[str]) -> Config:
    parser = options.CommandParser(
        prog="python -m scripts.compare",
        description="Measures pdserve beside `vllm serve`, SMG, vllm-router and Dynamo. On a CPU the engines' "
        "times are emulated: they wait as long as an H100 would.",
        epilog="Flags after -- go to every engine, under the names that `vllm serve` uses.",
        allow_abbrev=False,
    )
    parser.add("--model", "MODEL", "A Hugging Face name or a folder, which the engines then compute.")
    parser.add_switch("--unpaced", "Have the engines compute the tiny random Qwen3-VL. Always so on a GPU.")
    parser.add("--stacks", "A,B", f"Some of {', '.join(STACKS)}. All if not given.", _some_of(STACKS))
    text = f"Some of {', '.join(MEASURES)}. The first {len(HEADLINE)} if not given."
    parser.add("--measures", "A,B", text, _some_of(MEASURES))
    parser.add("--baseline", "COMMIT", "An earlier commit, whose router the measure `router` takes too.")
    parser.add("--trace", "FILE", "A trace in Mooncake's format. The measure `trace` needs one.", Path)
    text = "How often each measure is taken: `admission` 3 times at most, and `plan` and `trace` once."
    parser.add("--rounds", "N", text, options.count, 5)
    text = "Run one stack at a time, to save memory, instead of interleaving them. Always so on a GPU."
    parser.add_switch("--in-turn", text)
    parser.add("--start-timeout", "SECONDS", "How long a stack may take to start.", options.seconds, 900)
    parser.add("--out", "FOLDER", "Where results and logs go.", Path, Path("out/bench"))
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split])

    named, engine_flags = launch_line.read(argv[split + 1 :])
    model, on = args.model or named, device.detect()
    paced = on == "cpu" and not (model or args.unpaced)
    barred = set() if paced else {DYNAMO, *ONLY_PACED, *(() if on == "cuda" and model else NEED_A_GPUS_PACE)}
    for name in barred.intersection([*(args.stacks or ()), *(args.measures or ())]):
        raise SetupError(f"{name} needs paced engines, which run on a CPU with no --model and no --unpaced")
    stacks = args.stacks or [name for name in STACKS if name not in barred]
    wanted = args.measures or [name for name in (*HEADLINE, *["trace"] * bool(args.trace)) if name not in barred]
    measures = [name for name in wanted if not set(stacks).isdisjoint(MEASURES[name])]
    if ("trace" in measures) != bool(args.trace):
        raise SetupError("--trace and the measure trace need each other")
    if args.trace and not trace.read(args.trace)[-1].timestamp:
        raise SetupError(f"all the requests of {args.trace} arrive at once, so it has no load to scale")
    for name in set(args.measures or ()) - set(measures):
        raise SetupError(f"the measure {name} needs one of these stacks: {', '.join(MEASURES[name])}")
    measured = [stack for stack in stacks if any(stack in MEASURES[name] for name in measures)]
    for name in set(args.stacks or ()) - set(measured):
        raise SetupError(f"none of these measures applies to the stack {name}")
    if args.baseline and "router" not in measures:
        raise SetupError("--baseline needs the measure router")
    needs_model = not WITHOUT_MODEL.issuperset(measures)
    if not needs_model and (model or engine_flags):
        raise SetupError(f"the measure {measures[0]} runs no model: drop --model and the engine flags")
    return Config(
        model=model or (str(launch.model() if paced else models.qwen3_vl()) if needs_model else "scripted"),
        tiny=not model,
        paced=paced,
        engine_flags=engine_flags,
        device=on,
        stacks=measured,
        measures=measures,
        rounds=args.rounds,
        in_turn=args.in_turn or on == "cuda",
        start_seconds=args.start_timeout,
        out=args.out,
        trace=args.trace,
        baseline=peers.sources_of(args.baseline, peers.ROOT / "out" / "baselines") if args.baseline else None,
    )


async def _run(config: Config, samples: Samples) -> str | None:
    """Runs the comparison, and returns why it failed, if it did. A signal cancels it, which stops every stack."""
    run = asyncio.create_task(Run(config, samples).all())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, run.cancel)
    try:
        await run
    except Failed as error:
        return str(error)
    except asyncio.CancelledError:
        return "interrupted"
    return None


def main(argv: Sequence[str]) -> int:
    config, samples = parse(argv), Samples()
    try:
        (config.out / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make --out {config.out}: {error.strerror}") from None
    if set(config.stacks) - {OURS, AUTO, DYNAMO} or "agreement" in config.measures:
        peers.install(config.device)
    if RUST in config.stacks:
        peers.rust_front_end()
    if DYNAMO in config.stacks:
        peers.install_dynamo()
        namespace.enter()
    # The routers started here would demand an API key from the environment, and the requests carry none.
    for variable in (options.API_KEY_VARIABLE, options.VLLM_API_KEY_VARIABLE):
        os.environ.pop(variable, None)
    failure = uvloop.run(_run(config, samples))
    if samples.values:
        report.write(samples, config, failure)
        print(f"\n{report.markdown(samples, config.paced)}\nResults and logs: {config.out}")
    if failure:
        print(f"compare: the run failed: {failure}", file=sys.stderr)
    return 1 if failure else 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except SetupError as error:
        print(f"compare: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
