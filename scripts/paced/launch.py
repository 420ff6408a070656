"""The model, the engine flags and the variables that put the paced worker under any vLLM server."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from scripts import models
from scripts.paced import pace

CONTEXT_TOKENS, CHUNK_TOKENS = 81_920, 8192
# A larger picture is shrunk, as those who serve photos usually ask. An A4 page at 150 dpi just fits.
PICTURE_PIXELS = 2_200_000

PDSERVE = (sys.executable, "-m", "scripts.paced")
"""Stands in for the `pdserve` command, for workers."""

_ROOT = Path(__file__).parents[2]
_SMALL = {"count": 999, "width": 64, "height": 64}
_MEDIA = {"image": _SMALL, "video": _SMALL | {"num_frames": 2}}

ENVIRONMENT = {"PYTHONPATH": str(_ROOT), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
FLAGS = (
    "--worker-cls=scripts.paced.worker.Worker",
    "--dtype=bfloat16",
    f"--kv-cache-memory-bytes={pace.KV_TOKENS * pace.TINY_KV_BYTES}",
    # The smallest that the CPU takes. A GPU has blocks of 16.
    "--block-size=32",
    # These two are vLLM's defaults on an H100.
    "--enable-chunked-prefill",
    f"--max-num-batched-tokens={CHUNK_TOKENS}",
    # The model runner keeps a whole context for each sequence, so an H100's 1,024 would cost 0.4 GB an engine.
    "--max-num-seqs=320",
    # The counts are the defaults. The sizes are those of the media that a server warms up on, which shortens its start.
    f"--limit-mm-per-prompt={json.dumps(_MEDIA, separators=(',', ':'))}",
)


def model() -> Path:
    """The tests' tiny Qwen3-VL, with a long context and smaller pictures. Some servers read those from the
    model's files alone."""
    tiny = models.qwen3_vl()
    folder = tiny.with_name(f"Qwen3-VL-paced-{CONTEXT_TOKENS}-{PICTURE_PIXELS}")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=tiny.parent) as scratch:
            copy = Path(shutil.copytree(tiny, Path(scratch, "copy")))
            config = json.loads((copy / "config.json").read_text())
            config["text_config"]["max_position_embeddings"] = CONTEXT_TOKENS
            (copy / "config.json").write_text(json.dumps(config))
            tokenizer = json.loads((copy / "tokenizer_config.json").read_text())
            (copy / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"model_max_length": CONTEXT_TOKENS}))
            processor = json.loads((copy / "processor_config.json").read_text())
            processor["image_processor"]["size"]["longest_edge"] = PICTURE_PIXELS
            (copy / "processor_config.json").write_text(json.dumps(processor))
            (copy / "preprocessor_config.json").write_text(json.dumps(processor["image_processor"]))
            copy.rename(folder)
    return folder
