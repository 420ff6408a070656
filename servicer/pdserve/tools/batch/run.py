"""A batch from start to end: check the input, send what has no result yet, and write the output."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pdserve.client import many
from pdserve.client.progress import Progress
from pdserve.tools.batch import input_file, output_file
from pdserve.tools.batch.input_file import BatchRequest
from pdserve.tools.batch.output_file import Output, Result
from pdserve.tools.batch.sender import Sender, Target
from pdserve.transport import net
from pdserve_engine.errors import SetupError

_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class BatchConfig:
    input: Path
    output: Path
    target: Target
    concurrency: int
    retry_failed: bool


async def run(config: BatchConfig) -> list[Result]:
    """Runs the batch, and returns its first few failures. If it raises, the results so far are kept."""
    net.raise_limit()
    ids = input_file.check(config.input)
    with output_file.opened(config.output, ids) as output:
        failed = output.failed()
        unsent = output.missing().union(failed if config.retry_failed else ())
        progress = Progress(len(ids), done=len(ids) - len(unsent), failed=0 if config.retry_failed else len(failed))
        async with Sender(config.target) as sender:
            if unsent:
                await sender.check()
            with progress:
                await _send_all(_requests(config.input, unsent), sender, output, progress, config.concurrency)
        output.finish()
        return [output.result(each) for each in output.failed()[:_FAILURES_SHOWN]]


def _requests(path: Path, unsent: set[str]) -> Iterator[BatchRequest]:
    for request in input_file.read(path) if unsent else ():
        if request.id in unsent:
            unsent.remove(request.id)
            yield request
    if unsent:
        raise SetupError(f"{path} has changed since the batch began: run the command again")


async def _send_all(
    requests: Iterator[BatchRequest], sender: Sender, output: Output, progress: Progress, concurrency: int
) -> None:
    def keep(_: BatchRequest, result: Result) -> None:
        output.add(result)
        progress.advance(failed=result.error is not None)

    await many.in_tasks(requests, lambda request: sender.send(request, progress.note), keep, concurrency)
