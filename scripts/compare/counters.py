"""Reads the Prometheus counters of our routers and workers."""

from collections import Counter
from collections.abc import Iterable

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from scripts.compare.commands import HOST, Command
from scripts.compare.stack import Failed

_SECONDS = 30


async def read(commands: Iterable[Command | None], name: str, label: str) -> Counter[str]:
    """Reads one counter by the values of one label, summed over the pdserve processes among `commands`."""
    found: Counter[str] = Counter()
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_SECONDS), raise_for_status=True) as session:
        for command in (each for each in commands if each and each.metrics_port):
            try:
                async with session.get(f"http://{HOST}:{command.metrics_port}/metrics") as response:
                    families = list(text_string_to_metric_families(await response.text()))
            except (aiohttp.ClientError, OSError) as error:
                raise Failed(f"cannot read the metrics of {command.name}: {error!r}") from None
            # A missing counter fails the run. Read as 0, it would meet a target that wants 0.
            if name.removesuffix("_total") not in (family.name for family in families):
                raise Failed(f"{command.name} has no counter {name}")
            for sample in (sample for family in families for sample in family.samples if sample.name == name):
                found[sample.labels[label]] += int(sample.value)
    return found
