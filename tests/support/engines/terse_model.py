"""The random Qwen3-VL, changed so that it ends its answers and its tool calls.

As it is, it would write until its limit, and fill a tool's arguments with white space.
"""

import shutil

from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from scripts import models

WORDS = " red blue green sky sun rain snow wind cloud."
STEP = 1000


def build(folder):
    """Two hidden values pass the layers unchanged: a constant, and 1 at a full stop or -1 at the end of a prompt."""
    shutil.copytree(models.qwen3_vl(), folder)
    tokenizer, weights = Tokenizer.from_file(str(folder / "tokenizer.json")), load_file(folder / "model.safetensors")
    words, end = tokenizer.encode(WORDS, add_special_tokens=False).ids, tokenizer.token_to_id("<|im_end|>")
    for name, weight in weights.items():
        if "visual" not in name and name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:2] = 0
        elif name.endswith("embed_tokens.weight"):
            weight[:, :2] = 1, 0
            weight[words[-1], 1], weight[tokenizer.encode("?\n", add_special_tokens=False).ids, 1] = 1, -1
    # It likes its words best, then to end, then whatever a grammar asks for, and white space least.
    head = weights["lm_head.weight"]
    texts = tokenizer.decode_batch([[token] for token in range(len(head))])
    head[:, 0], head[:, 1] = [-STEP * (2 + any(map(str.isspace, text))) for text in texts], 0
    head[words, 0], head[words[-1], 1], head[end, :2] = 0, STEP / 2, (-STEP, 2 * STEP)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
