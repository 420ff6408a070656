"""Models that see."""

from pathlib import Path
from typing import Any

import transformers as hf

from scripts.models import parts

GEMMA_WINDOW = 192

_SPREAD = {"initializer_range": parts.TEXT["initializer_range"]}
_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_HALF_ROPE = {**_ROPE, "partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]}
_QWEN_MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_QWEN_PARTS = {
    "image": "<|vision_start|><|image_pad|>{% if not bare %}<|vision_end|>{% endif %}",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
}


def _ids(tokens: Any, marks: dict[str, str]) -> dict[str, int]:
    return {setting: tokens.convert_tokens_to_ids(mark) for setting, mark in marks.items()}


def _pixels(fewest: int, most: int) -> dict[str, Any]:
    return {"size": {"shortest_edge": fewest, "longest_edge": most}}


def _grid_tower(**changes: Any) -> dict[str, Any]:
    """A tower that takes pictures of any size, as Qwen's and GLM's do."""
    sizes = {"depth": 1, "hidden_size": 64, "intermediate_size": 128, "num_heads": 1, "out_hidden_size": 128}
    return sizes | _SPREAD | changes


def _square_tower(side: int, **changes: Any) -> dict[str, Any]:
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return sizes | _SPREAD | {"image_size": side, "patch_size": 14} | changes


def _published_siglip(name: str) -> str:
    name = name.replace(".model.model.", ".model.")
    return name if ".vision_model." in name else name.replace("vision_tower.", "vision_tower.vision_model.")


def _qwen3_processor(tokens: Any) -> Any:
    shape = {"patch_size": 16, "merge_size": 2, **_COLOURS}
    pictures = hf.Qwen2VLImageProcessor(**_pixels(4096, 1 << 24), **shape)
    videos = hf.Qwen3VLVideoProcessor(**_pixels(4096, 1 << 22), **shape)
    return hf.Qwen3VLProcessor(pictures, tokens, videos, chat_template=tokens.chat_template)


def qwen3_vl(folder: Path) -> None:
    tokens = parts.tokenizer(*_QWEN_MARKS.values(), parts=_QWEN_PARTS)
    tokens.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    rope = {**_ROPE, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
    config = hf.Qwen3VLConfig(
        text_config=parts.text_config(tokens, num_key_value_heads=1, head_dim=64, rope_parameters=rope),
        vision_config=_grid_tower(patch_size=16, deepstack_visual_indexes=[0]),
        tie_word_embeddings=False,
        **_ids(tokens, _QWEN_MARKS),
    )
    parts.save(folder, hf.Qwen3VLForConditionalGeneration(config), _qwen3_processor(tokens))


def qwen3_5(folder: Path) -> None:
    """Gated delta nets and attention in turn."""
    tokens = parts.tokenizer(*_QWEN_MARKS.values(), parts=_QWEN_PARTS)
    delta = {f"linear_{kind}_head_dim": 128 for kind in ("key", "value")}
    delta |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    rope = {**_HALF_ROPE, "mrope_interleaved": True}
    config = hf.Qwen3_5Config(
        text_config=parts.text_config(tokens, head_dim=64, rope_parameters=rope, **layers, **delta),
        vision_config=_grid_tower(hidden_size=128, num_heads=2),
        **_ids(tokens, _QWEN_MARKS),
    )
    model = hf.Qwen3_5ForConditionalGeneration(config)
    parts.fill(model, "A_log", -4)  # The state then fades slowly, so a wrong one shows.
    parts.save(folder, model, _qwen3_processor(tokens))


def qwen2_5_vl(folder: Path) -> None:
    tokens = parts.tokenizer(*_QWEN_MARKS.values(), parts=_QWEN_PARTS)
    rope = {**_ROPE, "mrope_section": [12, 10, 10]}
    config = hf.Qwen2_5_VLConfig(
        text_config=parts.text_config(tokens, rope_parameters=rope, bos_token_id=1, eos_token_id=2),
        vision_config=_grid_tower(depth=2, hidden_size=128, num_heads=2, fullatt_block_indexes=[1]),
        **_ids(tokens, _QWEN_MARKS),
    )
    pictures, videos = (kind(**_pixels(3136, 1 << 19)) for kind in (hf.Qwen2VLImageProcessor, hf.Qwen2VLVideoProcessor))
    processor = hf.Qwen2_5_VLProcessor(pictures, tokens, videos, chat_template=tokens.chat_template)
    parts.save(folder, hf.Qwen2_5_VLForConditionalGeneration(config), processor)


def gemma3(folder: Path) -> None:
    """Two sliding-window layers, then full attention."""
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokens = parts.tokenizer(parts={"image": marks["boi_token"]}, extra_special_tokens=marks)
    tokens.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM's processor looks these up.
    layers = {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    attention = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": GEMMA_WINDOW}
    config = hf.Gemma3Config(
        text_config=parts.text_config(tokens, **layers, **attention),
        vision_config=_square_tower(224, vision_use_head=False),
        mm_tokens_per_image=64,
        **_SPREAD,
        **_ids(tokens, {f"{name}_index": mark for name, mark in marks.items()}),
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    # As it starts, it would ignore pictures, repeat its last token, and attend too evenly for one position to matter.
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=config.initializer_range)
    for norm in ("post_attention_layernorm", "post_feedforward_layernorm"):
        parts.fill(model, f"{norm}.weight", 7, within="language_model")
    parts.fill(model, "q_norm.weight", 2)
    pictures = hf.Gemma3ImageProcessor(size={"height": 224, "width": 224}, **_COLOURS)
    parts.save(folder, model, hf.Gemma3Processor(pictures, tokens, tokens.chat_template, image_seq_length=64))
    parts.rename_weights(folder, _published_siglip)


def llava_onevision(folder: Path) -> None:
    marks = {"image": "<image>", "video": "<video>"}
    tokens = parts.tokenizer(*marks.values(), parts=marks)
    side = 112
    tiling = {"image_grid_pinpoints": [[rows * side, columns * side] for rows in (1, 2) for columns in (1, 2)]}
    config = hf.LlavaOnevisionConfig(
        text_config=parts.text_config(tokens, model_type="qwen2"),
        vision_config=_square_tower(side, model_type="siglip_vision_model", vision_use_head=False),
        **tiling,
        **_ids(tokens, {f"{name}_token_index": mark for name, mark in marks.items()}),
    )
    size = {"height": side, "width": side}
    processor = hf.LlavaOnevisionProcessor(
        hf.LlavaOnevisionImageProcessor(size=size, **tiling),
        tokens,
        hf.LlavaOnevisionVideoProcessor(size=size),
        num_image_tokens=(side // 14) ** 2,
        vision_feature_select_strategy="full",
        chat_template=tokens.chat_template,
    )
    parts.save(folder, hf.LlavaOnevisionForConditionalGeneration(config), processor)
    parts.rename_weights(folder, _published_siglip)


def mistral3(folder: Path) -> None:
    tokens = parts.tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]", parts={"image": "[IMG]"})
    config = hf.Mistral3Config(
        text_config=parts.text_config(tokens, model_type="mistral", head_dim=64, sliding_window=None),
        vision_config=_square_tower(448, model_type="pixtral", head_dim=64),
        tie_word_embeddings=False,
        **_ids(tokens, {"image_token_index": "[IMG]"}),
    )
    pictures = hf.PixtralImageProcessor(size={"longest_edge": 448}, patch_size=14)
    processor = hf.PixtralProcessor(
        pictures, tokens, patch_size=14, spatial_merge_size=2, chat_template=tokens.chat_template
    )
    parts.save(folder, hf.Mistral3ForConditionalGeneration(config), processor)


def glm4v(folder: Path) -> None:
    marks: dict[str, str] = {}
    written = {}
    for kind in ("image", "video"):
        start, item, end = f"<|begin_of_{kind}|>", f"<|{kind}|>", f"<|end_of_{kind}|>"
        marks |= {f"{kind}_start_token_id": start, f"{kind}_token_id": item, f"{kind}_end_token_id": end}
        written[kind] = start + item + end
    tokens = parts.tokenizer(*marks.values(), parts=written)
    config = hf.Glm4vConfig(
        text_config=parts.text_config(tokens, rope_parameters=_HALF_ROPE),
        vision_config=_grid_tower(),
        **_ids(tokens, marks),
    )
    pictures, videos = (kind(**_pixels(12544, 1 << 20)) for kind in (hf.Glm4vImageProcessor, hf.Glm4vVideoProcessor))
    processor = hf.Glm4vProcessor(pictures, tokens, videos, chat_template=tokens.chat_template)
    parts.save(folder, hf.Glm4vForConditionalGeneration(config), processor)
