"""First tokens when several routers share the prefill workers."""

import asyncio
import random
from collections.abc import Sequence

from pdserve.tools.bench import figures
from scripts.compare import goodput
from scripts.compare.serving import Figures, timed
from scripts.compare.stack import Stack

ROUTERS = 4
# This keeps three prefill workers busy for about half of their time.
_SECONDS, _REQUESTS = 8, 56
# How many prompts arrive at the same moment, as when an agent fans out.
BURSTS = (1, 4)


async def measure(name: str, routers: Sequence[Stack], burst: int, seed: int) -> Figures:
    """Each long prompt goes to a random router at a random time. One seed gives the same arrivals."""
    rng, (prompt, tokens) = random.Random(seed), goodput.KINDS[0]
    moments = [rng.uniform(0, _SECONDS) for _ in range(_REQUESTS // burst)]
    arrivals = sorted((at, rng.randrange(len(routers))) for at in moments for _ in range(burst))
    times = [[at for at, to in arrivals if to == number] for number in range(len(routers))]
    loads = [(each, each.payloads(prompt, tokens, len(own)), own) for each, own in zip(routers, times, strict=True)]
    sent = await asyncio.gather(*(each.sender.at_times(payloads, own) for each, payloads, own in loads))
    routers[0].require_success(records := [record for each in sent for record in each])
    waits = timed(figures.spread(map(figures.first_token, records)))
    return {f"routers_{name}_{burst}_mean_ms": waits.mean, f"routers_{name}_{burst}_p90_ms": waits.p90}
