"""Models that read only text, and drafters and an adapter for one of them."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import save_file

from scripts.models import parts

_DRAFT_NOISE = 0.003
_LORA_RANK = 8


def _llama(**changes: Any) -> tuple[Any, Any]:
    tokens = parts.tokenizer()
    return hf.LlamaForCausalLM(hf.LlamaConfig(**parts.text_config(tokens, **changes))), tokens


def llama(folder: Path) -> None:
    parts.save(folder, *_llama())


def llama_draft(folder: Path) -> None:
    """So near to `llama` that some of its drafts are accepted, and some are not."""
    model, tokens = _llama()
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=_DRAFT_NOISE)
    parts.save(folder, model, tokens)


def llama_eagle(folder: Path) -> None:
    """An EAGLE head is one decoder layer with no first norm, behind a projection of two hidden states."""
    model, _ = _llama(num_hidden_layers=1, architectures=["LlamaForCausalLM"])
    layer = model.model.layers[0].state_dict(prefix="layers.0.")
    del layer["layers.0.input_layernorm.weight"]
    width = model.config.hidden_size
    layer["fc.weight"] = torch.empty(width, 2 * width).normal_(std=model.config.initializer_range)
    model.config.save_pretrained(folder)
    save_file(layer, folder / "model.safetensors")


def llama_lora(folder: Path) -> None:
    """An adapter in PEFT's format. It changes the keys and values, so its KV is of no use to the base model."""
    model, _ = _llama()
    targets, weights = ("k_proj", "v_proj", "o_proj"), {}
    for name, layer in model.named_modules(prefix="base_model.model"):
        if name.endswith(targets):
            weights[f"{name}.lora_A.weight"] = torch.empty(_LORA_RANK, layer.in_features).normal_(std=0.2)
            weights[f"{name}.lora_B.weight"] = torch.empty(layer.out_features, _LORA_RANK).normal_(std=0.2)
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _LORA_RANK, "lora_alpha": _LORA_RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def granite_hybrid(folder: Path) -> None:
    """A Mamba2 layer, then an attention layer."""
    tokens = parts.tokenizer()
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 64, "mamba_chunk_size": 64}
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 256}
    attention = {"position_embedding_type": "rope", "attention_multiplier": 0.125}
    config = parts.text_config(tokens, layer_types=["mamba", "attention"], **mamba, **dense, **attention)
    parts.save(folder, hf.GraniteMoeHybridForCausalLM(hf.GraniteMoeHybridConfig(**config)), tokens)


def deepseek_v3(folder: Path) -> None:
    """Latent attention, with a dense layer and then a layer of experts."""
    tokens = parts.tokenizer()
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    routing = {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    config = parts.text_config(tokens, q_lora_rank=128, first_k_dense_replace=1, moe_layer_freq=1, **experts, **routing)
    parts.save(folder, hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**config)), tokens)
