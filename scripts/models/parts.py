"""What the models share: a tokenizer, a chat template, sizes, and the way that they are saved."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers as hf
from safetensors.torch import load_file, save_file

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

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
TEXT: dict[str, Any] = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32768,
    "initializer_range": 0.2,
}


def template(**parts: str) -> str:
    return _TEMPLATE.replace("MEDIA", "".join(f"{{% elif p.type == '{k}' %}}{v}" for k, v in parts.items()))


def tokenizer(*marks: str, parts: dict[str, str] | None = None, **options: Any) -> Any:
    """SmolLM2's, with these special tokens. `parts` gives what the template writes for each kind of media."""
    made = hf.AutoTokenizer.from_pretrained(_TOKENIZER, **options)
    made.add_tokens(list(marks), special_tokens=True)
    made.model_max_length = TEXT["max_position_embeddings"]
    made.chat_template = template(**parts or {})
    return made


def text_config(tokens: Any, **changes: Any) -> dict[str, Any]:
    """With two KV heads, so that tensor parallelism has some to split."""
    return TEXT | {"vocab_size": len(tokens), "num_key_value_heads": 2} | changes


def fill(model: Any, ending: str, value: float, within: str = "") -> None:
    for name, weight in model.named_parameters():
        if name.endswith(ending) and within in name:
            weight.data.fill_(value)


def save(folder: Path, model: Any, processor: Any) -> None:
    """`processor` may be a tokenizer."""
    model.generation_config.eos_token_id = getattr(processor, "tokenizer", processor).eos_token_id
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if pictures := getattr(processor, "image_processor", None):
        pictures.save_pretrained(folder)  # Some routers read preprocessor_config.json.


def rename_weights(folder: Path, published: Callable[[str], str]) -> None:
    """Transformers saves some weights under other names than the published checkpoints have, and vLLM reads those."""
    file = folder / "model.safetensors"
    save_file({published(name): weight.clone() for name, weight in load_file(file).items()}, file)
