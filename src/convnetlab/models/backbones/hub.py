"""Weights on the Hugging Face hub: whether they are cached, and whether they can be fetched."""

import logging
import threading
from concurrent.futures import Future, wait

_WEIGHTS_FILES = "model.safetensors", "pytorch_model.bin"  # in the order in which timm asks


def cached_weights(hub_id: str) -> str | None:
    """Find the file of a model's weights in the hub's cache, without the network."""
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(hub_id, name) for name in _WEIGHTS_FILES)
    return next((path for path in found if isinstance(path, str)), None)


def check_reachable(hub_id: str) -> None:
    """Raise an error unless the hub answers one request in time.

    A download itself tries again for minutes. The request has a thread of its own, since its
    timeout omits the lookup of the host and starts anew for each of the host's addresses.
    """
    from huggingface_hub import constants, file_exists

    def ask() -> None:
        try:
            answer.set_result(file_exists(hub_id, _WEIGHTS_FILES[0]))
        except Exception as error:
            answer.set_exception(error)

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    answer, seconds = Future[bool](), constants.HF_HUB_ETAG_TIMEOUT
    threading.Thread(target=ask, daemon=True).start()
    if not wait([answer], seconds).done:
        raise TimeoutError(f"{constants.ENDPOINT} did not answer within {seconds} s")
    answer.result()
