"""A real worker whose identity builder misbehaves for requests whose cache salt says so."""

from msgspec.structs import replace

from pdserve.cli.main import main
from pdserve_engine.vllm import launch

WITHHELD = b"withheld"
real_start = launch.start


async def start(config):
    engine = await real_start(config)
    real_identify, real_restore = engine.identify, engine.restore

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

    engine.identify = identify
    # With no media at all, decode takes the prompt for plain text and numbers its positions so.
    engine.restore = lambda data, token_ids: None if data == WITHHELD else real_restore(data, token_ids)
    return engine


if __name__ == "__main__":
    launch.start = start
    main()
