"""Seeded damage to JSON values and to bytes."""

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
