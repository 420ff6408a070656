"""Prints the folder that puts real engines on another vLLM release when it is first on PYTHONPATH."""

import argparse
import sys

from scripts.releases import ReleaseError, for_cpu
from scripts.releases.folders import installed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.releases", description=__doc__)
    parser.add_argument("version", help="For example 0.36.0.")
    version = parser.parse_args().version
    try:
        build = installed()
        if build.on_cpu:
            print(for_cpu(version))
        elif build.release == version:
            print(build.folder)
        else:
            # Its kernels are tied to its own torch and FlashInfer, which a folder in front of ours can't swap.
            sys.exit(f"on a GPU, install that release instead: .venv/bin/uv pip install vllm=={version}")
    except ReleaseError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
