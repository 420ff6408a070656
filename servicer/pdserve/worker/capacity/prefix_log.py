"""The prompts that a worker is likely to have cached, for the routers that did not send them."""

from collections import deque

from pdserve_proto.v1 import worker_pb2 as wb

_MOST_HASHES = 1024
# The most that the log may take, and what Python spends on each prompt besides its bytes.
_LOG_BYTES, _ENTRY_BYTES = 4 << 20, 192
_PROMPTS_AT_ONCE = 128


class PrefixLog:
    """Prompts are numbered as they come. The oldest go once the newer ones would fill the worker's cache."""

    def __init__(self, cache_tokens: int) -> None:
        self.resets = 0
        self.end = 0
        """The number of the next prompt."""
        self._cache_tokens = cache_tokens
        # Each has its router, its tokens and its `SeenPrompt` as bytes. A parsed message takes over a kilobyte.
        self._prompts: deque[tuple[str, int, bytes]] = deque()
        self._tokens = self._bytes = 0

    def add(self, hint: wb.Hint, new_tokens: int) -> bool:
        """Returns whether there was anything to note."""
        if not (data := wb.SeenPrompt(marks=hint.marks[-_MOST_HASHES:], tokens=new_tokens).SerializeToString()):
            return False
        self._prompts.append((hint.router_id, new_tokens, data))
        self.end += 1
        self._tokens += new_tokens
        self._bytes += _ENTRY_BYTES + len(hint.router_id) + len(data)
        while len(self._prompts) > 1 and (self._tokens > self._cache_tokens or self._bytes > _LOG_BYTES):
            router_id, tokens, data = self._prompts.popleft()
            self._tokens -= tokens
            self._bytes -= _ENTRY_BYTES + len(router_id) + len(data)
        return True

    def reset(self) -> None:
        self.resets += 1
        self._prompts.clear()
        self._tokens = self._bytes = 0

    def since(self, number: int) -> list[tuple[int, str, bytes]]:
        """As many prompts from this number on as one status carries, each with its number and its router."""
        numbers = range(max(number, self.end - len(self._prompts)), self.end)[:_PROMPTS_AT_ONCE]
        return [(each, *self._prompts[each - self.end][::2]) for each in numbers]
