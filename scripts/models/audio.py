"""A model that hears."""

import json
from pathlib import Path
from typing import Any

import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from scripts.models import parts


def _byte_fallback_tokenizer(special: list[str]) -> Any:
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


def qwen2_audio(folder: Path) -> None:
    special = ["<|im_start|>", "<|im_end|>", "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]
    tokenizer = _byte_fallback_tokenizer(special)
    tokenizer.chat_template = template = parts.template(audio="".join(special[2:]))
    config = hf.Qwen2AudioConfig(
        text_config={**parts.TEXT, "model_type": "qwen2", "vocab_size": len(tokenizer)},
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
    parts.save(folder, hf.Qwen2AudioForConditionalGeneration(config), processor)
    parts.rename_weights(folder, lambda name: name.replace(".model.model.", ".model."))
    # Sampling defaults of the model's own, which a request's unset options must take.
    settings = Path(folder, "generation_config.json")
    own = {"do_sample": True, "temperature": 0.7, "top_k": 5, "repetition_penalty": 1.2}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own))
