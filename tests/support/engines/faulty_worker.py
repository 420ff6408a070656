"""A real worker whose identity builder misbehaves for requests whose cache salt says so.

A signal makes it take a sliding window for full attention, and the next puts that right again.
"""

import signal

from msgspec.structs import replace

from pdserve.cli.main import main
from pdserve.worker.services import prefill_call
from pdserve_engine.vllm import launch

WITHHELD = b"withheld"
SWITCH_WINDOW_FIX = signal.SIGUSR2
real_start = launch.start


async def start(settings):
    engine = await real_start(settings)
    real_identify, real_restore = engine.renderer.identify, engine.renderer.restore

    def identify(prompt):
        salt = prompt.plan.cache_salt or ""
        if salt.startswith("builder-raises"):
            raise ZeroDivisionError("forced")
        if salt.startswith("withheld"):
            return WITHHELD
        if salt.startswith("no-grids"):
            items = {kind: [{} for _ in found] for kind, found in prompt.media.items.items()}
            prompt = replace(prompt, media=replace(prompt.media, items=items))
        return real_identify(prompt)

    def switch_window_fix(*_):
        engine.cache.keeps_every_position = not engine.cache.keeps_every_position

    signal.signal(SWITCH_WINDOW_FIX, switch_window_fix)
    engine.renderer.identify = identify
    # With no media at all, decode takes the prompt for plain text and numbers its positions so.
    engine.renderer.restore = lambda data, token_ids: None if data == WITHHELD else real_restore(data, token_ids)
    return engine


if __name__ == "__main__":
    launch.start = start
    prefill_call._AHEAD_TOKENS = 256  # The tiny model has no prompt as long as the default.
    main()
