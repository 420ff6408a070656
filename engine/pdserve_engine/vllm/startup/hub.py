"""Makes sure that the Hugging Face Hub has listed a model's files before vLLM downloads them."""

import logging
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from pdserve_engine.errors import SetupError

logger = logging.getLogger(__name__)


def cache_listing(model: str, revision: str | None, token: str | bool | None) -> None:
    """When the listing fails, the hub's client passes off whatever is cached as the whole model.

    vLLM caches `config.json` first, so it would go on with no tokenizer and never learn why. Here a new model has
    nothing cached yet, so the failure shows. A listing that succeeds is kept on disk for vLLM's own calls.
    """
    if constants.HF_HUB_OFFLINE or Path(model).exists():
        return
    try:
        snapshot_download(model, revision=revision, token=token, allow_patterns=["config.json", "params.json"])
    except LocalEntryNotFoundError as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise SetupError(
            f"cannot download {model} from {constants.ENDPOINT}; try again, or give a folder: {cause}"
        ) from error
    except Exception:
        # vLLM knows names that the hub does not, can do with a read-only cache, and reports what stops it.
        logger.debug("the model's files were not listed", exc_info=True)
