"""Seeded damage to JSON values and to bytes."""

from scripts.samples import part, user

CHAT = {
    "messages": [
        *user("Hi", part("image", b"x"), {"type": "input_audio", "input_audio": {"data": "eA==", "format": "wav"}}),
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
    "chat_template_kwargs": {"a": 1},
    "logprobs": True,
    "top_logprobs": 1,
    "logit_bias": {"1": 1},
    "n": 1,
}
COMPLETION = {
    "prompt": [[1, 2], [3]],
    "stream": True,
    "stream_options": {"include_usage": True},
    "stop": ["a"],
    "structured_outputs": {"choice": ["a"]},
    "echo": True,
    "seed": 1,
    "stop_token_ids": [1],
    "model": "m",
}
ODD = [
    None,
    True,
    False,
    -1,
    0,
    1,
    3,
    2**31,
    2**63,
    10**30,
    0.5,
    1e308,
    1e-320,
    "",
    "x",
    "-1",
    "inf",
    "\0",
    "\ud800",
    "é{",
]
ODD += [[], {}, [[]], [None], [""], [1, "a"], [-1], [2**30], {"": None}, {"type": "text"}, {"-1": 1}]


def _slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _slots(value[key])


def mutated_json(rng, value):
    """Replaces or removes one part of it, in place."""
    holder, key = rng.choice(list(_slots(value)))
    if rng.random() < 0.15:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD)
    return value


def mutated_bytes(rng, data):
    at = rng.randrange(len(data))
    return data[:at] + rng.choice([b"", rng.randbytes(1), b"[" * 5000, b'"']) + data[at + rng.choice([1, 1, 9, 9999]) :]
