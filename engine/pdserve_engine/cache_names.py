"""Cache salts and media hashes that have a public part, which KV events publish, and a private one.

A scheduler that follows those events, such as llm-d's, works out the same names from the request as plain vLLM would.
The engine keys its caches by the whole name.
"""

# vLLM refuses a cache salt that has an at sign, so no caller can spell a private part.
_SEPARATOR = "@pdserve:"


def private(public_part: str, private_part: str) -> str:
    return public_part + _SEPARATOR + private_part


def public(name: str) -> str:
    return name.rsplit(_SEPARATOR, 1)[0]
