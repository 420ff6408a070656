"""The packages that only the `bench` extra installs."""

import importlib

from pdserve_engine.errors import SetupError


def require(purpose: str, *modules: str) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ImportError:
            raise SetupError(f"{purpose} needs {module}: install pdserve with its [bench] extra") from None
