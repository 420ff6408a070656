"""Tiny models with random weights, for the tests, the benchmark and the chaos run.

They are the real architectures, so positions, media and KV behave as they do at full size. Large initial weights
make the output depend on every position, so that a wrong one changes the tokens.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CACHE = Path(__file__).parent.parent / "out" / "models"

_TEMPLATE = (
    "{% if refuse %}{{ raise_exception(refuse) }}{% endif %}"
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% elif m.content %}{% for p in m.content %}"
    "{% if p.type == 'text' %}{{ p.text }}MEDIA{% endif %}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "{% if not (loop.last and bare) %}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt and not bare %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
_TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32768,
    "initializer_range": 0.2,
}


def qwen3_vl() -> Path:
    return _built("Qwen3-VL-random")


def qwen2_audio() -> Path:
    """Its tokenizer falls back to bytes, as SentencePiece ones do."""
    return _built("Qwen2-Audio-random")


def _built(name: str) -> Path:
    """Builds it in another process, which keeps torch out of the caller's."""
    folder = _CACHE / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8] / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.mkdtemp(dir=folder.parent)
        subprocess.run([sys.executable, __file__, name, scratch], check=True)
        shutil.move(scratch, folder)
    return folder


def _template(**parts: str) -> str:
    return _TEMPLATE.replace("MEDIA", "".join(f"{{% elif p.type == '{k}' %}}{v}" for k, v in parts.items()))


def _save(folder: str, model: Any, processor: Any) -> None:
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _build_qwen3_vl(folder: str) -> None:
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(_TOKENIZER)
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.model_max_length = _TEXT["max_position_embeddings"]
    tokenizer.chat_template = template = _template(
        image="<|vision_start|><|image_pad|>{% if not bare %}<|vision_end|>{% endif %}",
        video="<|vision_start|><|video_pad|><|vision_end|>",
    )
    start, end, image, video = tokenizer.convert_tokens_to_ids(marks)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
    config = hf.Qwen3VLConfig(
        text_config={**_TEXT, "vocab_size": len(tokenizer), "head_dim": 64, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_heads": 1,
            "out_hidden_size": 128,
            "patch_size": 16,
            "deepstack_visual_indexes": [0],
            "initializer_range": 0.2,
        },
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
        tie_word_embeddings=False,
    )
    shape = {"patch_size": 16, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pictures = hf.Qwen2VLImageProcessor(size={"shortest_edge": 4096, "longest_edge": 1 << 24}, **shape)
    videos = hf.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 1 << 22}, **shape)
    processor = hf.Qwen3VLProcessor(pictures, tokenizer, videos, chat_template=template)
    _save(folder, hf.Qwen3VLForConditionalGeneration(config), processor)
    pictures.save_pretrained(folder)  # Some routers read preprocessor_config.json.


def _byte_fallback_tokenizer(special: list[str]) -> Any:
    import transformers as hf
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    letters = "abcdefghijklmnopqrstuvwxyz"
    vocabulary = {piece: index for index, piece in enumerate(pieces + [f"▁{letter}" for letter in letters])}
    core = Tokenizer(models.BPE(vocabulary, [("▁", letter) for letter in letters], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    core.add_special_tokens(special)
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>")


def _build_qwen2_audio(folder: str) -> None:
    import transformers as hf
    from safetensors.torch import load_file, save_file

    special = ["<|im_start|>", "<|im_end|>", "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]
    tokenizer = _byte_fallback_tokenizer(special)
    tokenizer.chat_template = template = _template(audio="".join(special[2:]))
    config = hf.Qwen2AudioConfig(
        text_config={**_TEXT, "model_type": "qwen2", "vocab_size": len(tokenizer)},
        audio_config={
            "model_type": "qwen2_audio_encoder",
            "d_model": 64,
            "encoder_layers": 1,
            "encoder_attention_heads": 1,
            "encoder_ffn_dim": 128,
            "initializer_range": 0.2,
        },
        audio_token_index=special.index("<|AUDIO|>"),
    )
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=128), tokenizer, template)
    _save(folder, hf.Qwen2AudioForConditionalGeneration(config), processor)
    # Transformers saves one level more than the published checkpoints have, and vLLM reads those.
    weights = Path(folder, "model.safetensors")
    save_file({name.replace(".model.model.", ".model."): t.clone() for name, t in load_file(weights).items()}, weights)
    # Sampling defaults of the model's own, which a request's unset options must take.
    settings = Path(folder, "generation_config.json")
    own = {"do_sample": True, "temperature": 0.7, "top_k": 5, "repetition_penalty": 1.2}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own))


if __name__ == "__main__":
    import torch

    torch.manual_seed(0)
    {"Qwen3-VL-random": _build_qwen3_vl, "Qwen2-Audio-random": _build_qwen2_audio}[sys.argv[1]](sys.argv[2])
