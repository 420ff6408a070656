"""What the tests of KV tiers do with a stack whose workers have them."""

import contextlib
import fcntl
import functools
import secrets
from dataclasses import dataclass
from pathlib import Path

from scripts.processes import wait_until
from scripts.reference import TIE_EPSILON, Expected
from tests.support import http
from tests.support.engines.families import SHORT, random_ids
from tests.support.engines.real import Stack

RAM_FLAG = f"--kv-offloading-size={8 / 1024}"


@contextlib.contextmanager
def locked(folder):
    """Holds the folder's lock, as a frozen worker that shares it would. No file is added or evicted meanwhile."""
    with open(folder / "pdserve-kv/used") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@dataclass
class Tiers:
    stack: Stack
    folder: Path

    def ask(self, body, router=None):
        """Checks the answer against one server's, and returns its cached tokens."""
        stack, body = self.stack, {**SHORT, "cache_salt": "tiers", **body}
        if stack.tie == TIE_EPSILON:
            reply = stack.same_reply(Expected.body(body), router)
        else:
            stack.check(body, (reply := http.ask(router or stack.router, body))["choices"][0]["token_ids"])
        return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    @functools.cached_property
    def _to_decode(self):
        return self.stack.fleet.router([], [self.stack.decode], "--decode-fallback").wait_ready()

    def on_decode_alone(self, body):
        return self.ask(body, self._to_decode)

    def push_out(self, tokens):
        """Has prefill alone compute so many new tokens."""
        for _ in range(tokens // 1000):
            http.ask(self.stack.router, {"prompt": random_ids(1030, secrets.token_hex()), **SHORT, "max_tokens": 1})

    @contextlib.contextmanager
    def hits(self, tier):
        def count():
            return self.stack.prefill.metric("pdserve_kv_tier_hit_tokens_total", tier=tier)

        before = count()
        yield
        wait_until(lambda: count() > before, 10, f"a hit in {tier}")

    def reset(self):
        reply = http.CLIENT.post(self.stack.router.url + "/reset_prefix_cache", headers={"x-api-key": "admin"}).json()
        assert reply["success"], reply

    def files(self):
        """The files at one moment. Without the lock, a listing could have both a file and the one that evicted it."""
        found = {}
        with locked(self.folder):
            for path in self.folder.glob("*/??/*"):
                with contextlib.suppress(FileNotFoundError):
                    found[path] = path.stat()
        return found

    def wait_for_files(self, count, what, seconds=10):
        """A file that is still being written has a suffix."""
        wait_until(lambda: [path.suffix for path in self.files()] == [""] * count, seconds, what)

    def chunks(self, count):
        """The files of the folder's one prompt, first chunk first."""
        self.wait_for_files(count, "the chunks to be written")
        self.stack.wait_until_idle()
        files = self.files()
        return sorted(files, key=lambda path: -files[path].st_mtime)
