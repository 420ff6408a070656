"""python -m scripts.models FOLDER NAME...: builds each model in a folder of its name."""

import sys
from pathlib import Path

import torch

from scripts.models import audio, text, vision

BUILDERS = {
    "Qwen3-VL-random": vision.qwen3_vl,
    "Qwen2-Audio-random": audio.qwen2_audio,
    "gemma3": vision.gemma3,
    "glm4v": vision.glm4v,
    "llava_onevision": vision.llava_onevision,
    "mistral3": vision.mistral3,
    "qwen2_5_vl": vision.qwen2_5_vl,
    "qwen3_5": vision.qwen3_5,
    "deepseek_v3": text.deepseek_v3,
    "granite_hybrid": text.granite_hybrid,
    "llama": text.llama,
    "llama_draft": text.llama_draft,
    "llama_eagle": text.llama_eagle,
    "llama_lora": text.llama_lora,
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        BUILDERS[name](Path(sys.argv[1], name))
