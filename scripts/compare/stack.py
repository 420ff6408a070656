"""A running stack: its processes, and the means to send it requests."""

import asyncio
import contextlib
import copy
import itertools
import random
import shlex
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path

from pdserve.cli.up import children
from pdserve.cli.up.children import Child
from pdserve.runtime.text import line
from pdserve.tools.bench import figures
from pdserve.tools.bench.load import Sender
from pdserve.tools.bench.results import Level
from pdserve.tools.bench.targets.grpc_target import GrpcTarget
from pdserve.tools.bench.targets.openai_target import OpenAiTarget
from pdserve.tools.bench.targets.target import BenchRecord, Body
from pdserve.tools.bench.workloads.synthetic import Synthetic
from scripts.compare import processes
from scripts.compare.commands import HOST, Command, Recipe

REQUEST_SECONDS = 180
_QUESTION = Synthetic(input_tokens=16)
_STOP_SECONDS = 5
_COMMAND_SECONDS = 600
_SETTLE_SECONDS = 30
_SETTLED_CORES = 0.1


class Failed(Exception):
    """The run cannot give honest figures. The message is one line."""


class Stack:
    """A recipe's processes. Those that the stack `beside` it already runs are shared, and are that one's to stop."""

    def __init__(self, recipe: Recipe, logs: Path, start_seconds: float, beside: "Stack | None" = None) -> None:
        self.recipe = recipe
        self.name = recipe.name
        self._shared = {
            command.name: beside.children[command.name]
            for command in recipe.commands
            if beside and command in beside.recipe.commands
        }
        self.children: dict[str, Child] = dict(self._shared)
        self.idle_cores = 0.0
        self.logs = logs
        self.start_seconds = start_seconds
        self.url = f"http://{HOST}:{(recipe.router or recipe.engines[0]).port}"
        self.sender = Sender(OpenAiTarget(f"{self.url}/v1"), REQUEST_SECONDS)

    async def start(self) -> None:
        """Starts the processes, and returns once the stack has answered a request."""
        recipe, deadline = self.recipe, time.monotonic() + self.start_seconds
        waves = [[engine] for engine in recipe.engines] if recipe.starts_in_turn else [list(recipe.engines)]
        for wave in (*waves, [recipe.router] if recipe.router else []):
            for command in wave:
                if command.name not in self.children:
                    self._spawn(command)
            for command in wave:
                while not await _listens(command.port):
                    await self._wait(deadline, f"{command.name} does not listen")
        # Routers listen before they have found their workers.
        while True:
            await self.sender.one(self.payloads(Synthetic(input_tokens=8), 2, 1)[0], record := BenchRecord())
            if not record.failure:
                return
            await self._wait(deadline, f"{record.failure.cause}: {record.failure.detail}")

    async def restart(self, name: str) -> None:
        """Stops one process, and starts it again."""
        children.stop([self.children.pop(name)], _STOP_SECONDS)
        await self.start()

    def _spawn(self, command: Command) -> None:
        log = self.logs / f"{self.name}-{command.name}.log"
        log.write_text(shlex.join([*(f"{k}={v}" for k, v in command.env.items()), *command.line]) + "\n")
        self.children[command.name] = Child(command.name, command.line, log, command.env)

    async def _wait(self, deadline: float, why: str) -> None:
        self.check()
        if time.monotonic() > deadline:
            raise Failed(f"{self.name} did not start in time ({line(why)}); see {self.logs}")
        await asyncio.sleep(0.25)

    def stop(self) -> None:
        started, self.children = self.children, {}
        children.stop([child for name, child in started.items() if name not in self._shared], _STOP_SECONDS)

    def check(self) -> None:
        for child in self.children.values():
            if not child.alive:
                status, last = child.process.returncode, line(child.tail()[-1])[:200]
                raise Failed(f"{self.name}'s {child.name} exited with status {status}: {last} (log: {child.log})")

    async def settle(self) -> None:
        """Waits until the stack has finished the work that a measure left behind, which would slow the next stack."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while await processes.busy_cores(self.children.values(), 0.2) > 1.1 * self.idle_cores + _SETTLED_CORES:
            if time.monotonic() > deadline:
                raise Failed(f"{self.name} is still busy {_SETTLE_SECONDS} s after its last request")

    async def run(self, name: str, command: Sequence[str]) -> None:
        """Runs a client of the stack to its end."""
        log = self.logs / f"{name.replace(' ', '-')}.log"
        log.unlink(missing_ok=True)
        child, deadline = Child(name, command, log, {"VLLM_NO_USAGE_STATS": "1"}), time.monotonic() + _COMMAND_SECONDS
        try:
            while child.alive and time.monotonic() < deadline:
                await asyncio.sleep(0.2)
        finally:
            child.kill()
        if child.process.returncode:
            raise Failed(f"`{name}` ended with status {child.process.returncode} (log: {log})")

    @contextlib.asynccontextmanager
    async def over_grpc(self) -> AsyncIterator["Stack"]:
        """This stack, with a sender that calls the router's gRPC front."""
        assert self.recipe.router
        typed = copy.copy(self)
        typed.sender = Sender(GrpcTarget(f"{HOST}:{self.recipe.router.grpc_port}"), REQUEST_SECONDS)
        try:
            yield typed
        finally:
            await typed.sender.target.close()

    def options(self, output_tokens: int) -> Body:
        """Asks for an answer that is greedy, unseeded and of a fixed length."""
        return {"model": self.recipe.model, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0}

    def bodies(self, workload: Synthetic, output_tokens: int, count: int) -> list[Body]:
        """Makes requests that no stack has seen before."""
        options = self.options(output_tokens)
        return [prompt | options for prompt in itertools.islice(workload.prompts("chat", random.Random()), count)]

    def payloads(self, workload: Synthetic, output_tokens: int, count: int) -> list[bytes]:
        return [self.sender.target.encode(body) for body in self.bodies(workload, output_tokens, count)]

    def question_about(self, *parts: Body) -> bytes:
        """A new question after these pictures or videos, for an answer of two tokens."""
        (body,) = self.bodies(_QUESTION, 2, 1)
        (message,) = body["messages"]
        message["content"] = [*parts, {"type": "text", "text": message["content"]}]
        return self.sender.target.encode(body)

    def require_success(self, records: Iterable[BenchRecord]) -> None:
        if failure := next(filter(None, (record.failure for record in records)), None):
            self.check()
            raise Failed(f"a request to {self.name} failed with {failure.cause}: {line(failure.detail)}")

    def summed_up(self, records: list[BenchRecord], output_tokens: int) -> Level:
        self.require_success(records)
        # A stack that dropped `ignore_eos` would be doing less work than the others.
        if odd := [record.output_tokens for record in records if record.output_tokens != output_tokens]:
            raise Failed(f"{self.name} gave {odd[0]} tokens where {output_tokens} were asked for")
        return figures.level(records)


async def _listens(port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection(HOST, port)
    except OSError:
        return False
    writer.close()
    return True


@contextlib.asynccontextmanager
async def running(
    recipe: Recipe, logs: Path, start_seconds: float, beside: Stack | None = None
) -> AsyncIterator[Stack]:
    stack = Stack(recipe, logs, start_seconds, beside)
    try:
        await stack.start()
        yield stack
    finally:
        stack.stop()
        await stack.sender.target.close()
