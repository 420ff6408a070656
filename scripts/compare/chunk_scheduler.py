"""The plain servers' scheduler. It lets a run try several chunk sizes without starting the servers again."""

import os
from pathlib import Path
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from scripts.compare import chunks


class Scheduler(AsyncScheduler):  # type: ignore[misc]
    def add_request(self, request: Any) -> None:
        """Sets the budget that `--max-num-batched-tokens` would have set."""
        self.max_num_scheduled_tokens = int(Path(os.environ[chunks.VARIABLE]).read_text())
        super().add_request(request)
