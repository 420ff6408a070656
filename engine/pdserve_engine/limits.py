"""The most that one request may ask for. docs/limits.md lists these."""

from pdserve_engine.errors import invalid

MIB = 1 << 20

BODY_BYTES = 64 * MIB
JSON_DEPTH = 64
# A JSON parser blocks every other thread, for a time that grows with the number of values and nodes.
JSON_VALUES = 8 * MIB
PROMPT_JSON_VALUES = 2 * MIB
JSON_NODES = MIB // 2
LIST_ITEMS = 16384
TOKENIZE_BYTES = 16 * MIB
PROMPTS = 1024
N = 128
CHOICES = 1024
MESSAGE_PARTS = 16384
STOP_STRINGS = 64
STOP_LENGTH = 1024
# On a GPU, more listed tokens overflow vLLM's sampler and kill the engine. The model adds stop tokens of its own.
LISTED_TOKENS = 1024
STOP_TOKENS = 100
BAD_WORD_TOKENS = 1024
PROMPT_LOGPROBS = MIB
REQUEST_ID_LENGTH = 256
ENGINE_PRIORITY = 32767
RESERVATIONS = 16384
UNSENT_BYTES = 64 * MIB

MEDIA_COUNT = 2048
MEDIA_ID_LENGTH = 256
MEDIA_BYTES = 1024 * MIB
WORKER_MEDIA_BYTES = 2048 * MIB
WORKER_PIXELS = 160_000_000
PICTURE_PIXELS = 250_000_000
REQUEST_PIXELS = 4_000_000_000
VIDEO_FRAMES = 1_000_000
AUDIO_SECONDS = 7200
AUDIO_DECODED_BYTES = 2048 * MIB
FETCH_SECONDS = 30
LONG_FETCH_SECONDS = 120
FETCHES_AT_ONCE = 64
FETCH_ATTEMPTS = 5
REDIRECTS = 10


def at_most(value: int, limit: int, what: str, param: str = "") -> None:
    if value > limit:
        raise invalid(f"{what} is {value:,}; the limit is {limit:,}", param)
