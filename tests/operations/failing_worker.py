"""A scripted worker with the faults that only a real engine or a bad network would cause.

One that runs 13 sequences fails every request.
"""

import itertools

from msgspec.structs import replace

from pdserve.cli.main import main
from pdserve_engine.errors import Kind, ServeError
from pdserve_engine.scripted.engine import ScriptedEngine
from pdserve_engine.types import TierLoad

# Hand-offs get through in between, so that every request ends.
FAULTS = (Kind.PREEMPTED, None, Kind.KV_LOAD_FAILED, None, Kind.HANDOFF_REFUSED, None)
real_start = ScriptedEngine.start


async def start(config):
    engine, faults = await real_start(config), itertools.cycle(FAULTS)
    real_load = engine.load

    async def fail_some_loads(point, job):
        if point == "load" and (kind := next(faults)):
            raise ServeError(kind, "forced")

    def fail_to_restore(*_):
        raise ZeroDivisionError("forced")

    async def fail_everything(point, job):
        if job:
            raise ZeroDivisionError("forced")

    if "--max-num-seqs=13" in config.flags:
        engine.hook = fail_everything
    elif config.role == "prefill":
        engine.load = lambda: replace(real_load(), blocks_used=engine.facts.blocks, tiers=[TierLoad("ram")])
    else:
        engine.hook, engine.renderer.restore = fail_some_loads, fail_to_restore
    return engine


if __name__ == "__main__":
    ScriptedEngine.start = start
    main()
