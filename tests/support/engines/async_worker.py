"""A real worker that schedules as it does on a GPU. vLLM's CPU platform would turn that off."""

from pdserve.cli.main import main
from pdserve_engine.vllm.startup import environment

real_prepare = environment.prepare


def allow_async_scheduling():
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keep_it(config):
        wanted = config.scheduler_config.async_scheduling
        update(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(keep_it)


def prepare(config, on):
    real_prepare(config, on)
    allow_async_scheduling()


if __name__ == "__main__":
    environment.prepare = prepare
    main()
elif __name__ == "__mp_main__":  # The engine's process resolves its configuration again.
    allow_async_scheduling()
