"""Tokenizes a text in pieces, so that a conversation's earlier turns come from the token memory.

Hugging Face's tokenizers first split a text at its added tokens, and then treat each part alone. So a cut just before
an added token changes nothing, provided that the tokenizer is sure to split there. The token stays with the text that
follows it, which keeps that text from being taken for the start of a prompt.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from transformers import TokenizersBackend
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from pdserve_engine.token_memory import TokenMemory, Tokens

# A shorter piece would cost more to look up than it saves.
_SHORTEST_PIECE = 128
# Each token that we cut at slows the search. Templates use few, and none of the numbered ones that pad a vocabulary.
_MOST_CUTS = 128
_CANDIDATE = re.compile(r"[<\[]\D+")
_SAMPLES = ("sample", "Two words.")


def _is_plain(tokenizer: Any) -> bool:
    """Whether the tokenizer passes a text unchanged to the library, which gives it the same tokens every time."""
    if not isinstance(tokenizer, TokenizersBackend) or tokenizer.split_special_tokens:
        return False
    if type(tokenizer.backend_tokenizer).__module__ != "tokenizers":  # VLLM_USE_FASTOKENS brings another library.
        return False
    kinds = type(tokenizer).__mro__
    # vLLM's pool of tokenizers only forwards a call.
    own = [kind for kind in kinds[: kinds.index(TokenizersBackend)] if ThreadSafeHFTokenizerMixin not in kind.__bases__]
    if any(name in vars(kind) for kind in own for name in ("__call__", "_encode_plus")):
        return False
    return not any(getattr(tokenizer.backend_tokenizer.model, name, None) for name in ("dropout", "alpha"))


def safe_cuts(tokenizer: Any) -> list[str]:
    """The added tokens before which this tokenizer always splits a text, whatever stands around them."""
    if not _is_plain(tokenizer):
        return []
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    # A normalized token is looked for only later, in text that the normalizer has changed.
    tokens = [token for _, token in sorted(added.items()) if not token.normalized]
    candidates = [token.content for token in tokens if _CANDIDATE.fullmatch(token.content)]
    if not candidates:
        return []
    # A search for tokens with one first character is many times faster.
    ((first, _),) = Counter(text[0] for text in candidates).most_common(1)
    # A token that begins before the cut must not reach over it. One that begins at the cut must not look behind it.
    tails = {token.content[at:] for token in tokens for at, each in enumerate(token.content) if at and each == first}
    rivals = tails | {token.content for token in tokens if token.lstrip or token.single_word}
    candidates = [text for text in candidates if text[0] == first][:_MOST_CUTS]
    return [text for text in candidates if not any(text.startswith(each) or each.startswith(text) for each in rivals)]


def _frame(tokenizer: Any) -> tuple[list[int], list[int]] | None:
    """The special tokens that go before and after a prompt. None if they are added in any other way."""
    pairs = [[tokenizer(text, add_special_tokens=add)["input_ids"] for add in (False, True)] for text in _SAMPLES]
    bare, framed = pairs[0]
    frames = ((framed[:at], framed[at + len(bare) :]) for at in range(len(framed)))
    fitting = [frame for frame in frames if all(whole == frame[0] + ids + frame[1] for ids, whole in pairs)]
    return fitting[0] if len(fitting) == 1 else None


class PieceTokenizer:
    def __init__(self, tokenizer: Any, memory: TokenMemory) -> None:
        self._tokenizer = tokenizer
        self._memory = memory
        cuts = safe_cuts(tokenizer)
        self._cut = re.compile("|".join(map(re.escape, cuts)))
        self._frame = _frame(tokenizer) if cuts else None
        self._shared = list(range(max(tokenizer.get_vocab().values()) + 1 if cuts else 0))
        """One object for each id. A remembered token then takes 8 bytes and not 40."""

    def __call__(
        self, text: str, *, add_special_tokens: bool, truncation: bool, max_length: int | None = None, **others: Any
    ) -> list[int] | None:
        """The ids that the tokenizer gives for these arguments. None where only the tokenizer itself can tell."""
        if self._frame is None or others:
            return None
        before, after = self._frame if add_special_tokens else ([], [])
        room = (max_length or 0) - len(before) - len(after)
        if truncation and room < 1:
            return None
        ids: list[int] = []
        for tokens in self._memory.get(list(self._pieces(text)), self._tokenize):
            ids += tokens
        if truncation and len(ids) > room:
            ids = ids[-room:] if self._tokenizer.truncation_side == "left" else ids[:room]
        return [*before, *ids, *after] if before or after else ids

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        while cut := self._cut.search(text, start + _SHORTEST_PIECE):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    def _tokenize(self, pieces: list[str]) -> Sequence[Tokens]:
        only_ids = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        encoded = self._tokenizer(pieces, add_special_tokens=False, **only_ids)
        return [tuple(map(self._shared.__getitem__, ids)) for ids in encoded["input_ids"]]
