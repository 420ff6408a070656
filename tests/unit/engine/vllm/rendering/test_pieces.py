"""Remembered tokens are the tokenizer's own, on real tokenizers of different kinds."""

import functools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers import AutoTokenizer
from vllm.tokenizers.hf import get_cached_tokenizer, maybe_make_thread_pool

from pdserve_engine.token_memory import SCOPE, TokenMemory
from pdserve_engine.vllm.rendering import pieces
from pdserve_engine.vllm.rendering.pieces import PieceTokenizer, safe_cuts

SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"


def as_llama(tokenizer):
    """Only the very start of a text gets a space, as in Llama 2 and Mistral."""
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)


def as_older_llama(tokenizer):
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None


def as_qwen(tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.truncation_side = "left"


def with_awkward_tokens(tokenizer):
    raw = functools.partial(AddedToken, normalized=False)
    awkward = [raw("<left>", lstrip=True), raw("<right>", rstrip=True), raw("<word>", single_word=True)]
    awkward += [raw("a<|im_end"), raw("<tool>"), raw("<tool>s", lstrip=True), raw("\n\n"), raw("e", single_word=True)]
    tokenizer.add_tokens([*awkward, AddedToken("<later>", normalized=True)])


KINDS = {
    "byte-level BPE": (SMOL, None),
    "unigram with an end token": (T5, None),
    "unigram with a stripping mask": ("FacebookAI/xlm-roberta-base", None),
    "lower-casing WordPiece": ("google-bert/bert-base-uncased", None),
    "multilingual WordPiece": ("google-bert/bert-base-multilingual-cased", None),
    "a space at the start only": (T5, as_llama),
    "a space before each part": (T5, as_older_llama),
    "composed characters": (SMOL, as_qwen),
    "awkward added tokens": (SMOL, with_awkward_tokens),
}
ODD = [" ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\u0301", "\u0338", "▁", "<", "[", ">", "|", "\0"]
WORDS = ["a", "e", "s", "The", "café", "十二人", "🥊", "user", "12345", "don't", "İ", "x_y"]
LONG = "".join(f"<|im_start|>user\nThis is turn {turn}. {'More words. ' * 20}<|im_end|>\n" for turn in range(30))
PLAIN = {"add_special_tokens": False, "truncation": False}


def load(name, change=None, **options):
    """The tokenizer, wrapped as vLLM's renderer has it."""
    tokenizer = AutoTokenizer.from_pretrained(name, **options)
    if change:
        change(tokenizer)
    return maybe_make_thread_pool(get_cached_tokenizer(tokenizer))


def counted(tokenizer, memory=None):
    memory, counts = memory or TokenMemory(), Counter()
    memory.on_lookup = lambda outcome, tokens: counts.update({outcome: tokens})
    return PieceTokenizer(tokenizer, memory), counts


@pytest.mark.parametrize("kind", KINDS)
def test_every_turn_of_a_rewritten_history_has_the_tokenizers_own_ids(kind, monkeypatch):
    monkeypatch.setattr(pieces, "_SHORTEST_PIECE", 1)
    tokenizer = load(*KINDS[kind])
    ours, counts = counted(tokenizer)
    added = [token for token in tokenizer.get_added_vocab() if "extra_id" not in token]
    halves = [half for token in added for half in (token[:3], token[3:], token.upper())]
    bits = st.one_of(*map(st.sampled_from, (added, added, halves, ODD, WORDS)), st.text(max_size=3))
    message = st.lists(bits, max_size=8).map("".join)
    edits = st.lists(st.tuples(st.integers(0, 6), st.integers(0, 1), message), min_size=3, max_size=8)

    @settings(max_examples=120, deadline=None, derandomize=True, database=None)
    @given(edits, st.booleans(), st.none() | st.integers(3, 40))
    def check(edits, add_special_tokens, max_length):
        history = []
        options = {"add_special_tokens": add_special_tokens, "truncation": bool(max_length), "max_length": max_length}
        for place, replaced, text in edits:
            history[place : place + replaced] = [text]
            assert ours("".join(history), **options) == tokenizer("".join(history), **options)["input_ids"]

    check()
    assert counts["hit"] > counts["miss"] / 4


def test_no_cut_is_made_at_a_token_that_depends_on_what_stands_before_it():
    cuts = set(safe_cuts(load(SMOL, with_awkward_tokens)))
    assert cuts >= {"<|im_start|>", "<right>"}
    assert not cuts & {"<left>", "<word>", "<later>", "<tool>", "<tool>s", "<|im_end|>"}


def drop_merges(tokenizer):
    tokenizer.backend_tokenizer.model.dropout = 0.1


def with_own_code(tokenizer):
    kind = type(tokenizer)
    tokenizer.__class__ = type(
        "Own", (kind,), {"_encode_plus": lambda *given, **more: kind._encode_plus(*given, **more)}
    )


@pytest.mark.parametrize(
    ("name", "change", "options"),
    [
        ("openai-community/gpt2", None, {}),  # Its only added token is normalized.
        (SMOL, None, {"split_special_tokens": True}),
        (SMOL, drop_merges, {}),
        (SMOL, with_own_code, {}),
    ],
)
def test_a_tokenizer_with_no_proven_cut_takes_the_long_way(name, change, options):
    ours, _ = counted(load(name, change, **options))
    assert ours(LONG, **PLAIN) is None


def test_an_option_that_we_do_not_know_takes_the_long_way():
    ours, _ = counted(load(SMOL))
    assert ours(LONG, **PLAIN, padding=True) is None


def test_a_turn_tokenizes_only_its_end_and_only_within_its_scope():
    ours, counts = counted(load(SMOL))
    whole = len(ours(LONG, **PLAIN))
    counts.clear()
    ours(LONG + "<|im_start|>user\nAnd now?", **PLAIN)
    assert counts["miss"] < 20 < whole - 20 < counts["hit"]
    counts.clear()
    token = SCOPE.set("another")
    ours(LONG, **PLAIN)
    SCOPE.reset(token)
    assert (counts["hit"], counts["miss"]) == (0, whole)


@pytest.mark.parametrize("size", [10, 5000])
def test_a_memory_that_is_too_small_stays_in_its_bound_and_changes_nothing(size):
    tokenizer, memory = load(SMOL), TokenMemory(size)
    ours, _ = counted(tokenizer, memory)
    for _ in range(2):
        assert ours(LONG, **PLAIN) == tokenizer(LONG, **PLAIN)["input_ids"]
        assert memory.bytes() <= size
