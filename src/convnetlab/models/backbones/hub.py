"""Weights on the Hugging Face hub: whether they are cached, and whether they can be fetched."""

import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager

from convnetlab.utils.errors import UnavailableError

logger = logging.getLogger(__name__)

_WEIGHTS_FILES = "model.safetensors", "pytorch_model.bin"  # in the order in which timm asks


def cached_weights(hub_id: str, names: Sequence[str] = _WEIGHTS_FILES) -> str | None:
    """Find the file of a model's weights in the hub's cache, without the network."""
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(hub_id, name) for name in names)
    return next((path for path in found if isinstance(path, str)), None)


def fetch(hub_id: str, name: str, terms: str = "") -> str:
    """Return the path of one of a model's files, from the cache or else from the hub."""
    from huggingface_hub import hf_hub_download

    if cached := cached_weights(hub_id, [name]):
        return cached
    if terms:
        announce_download(hub_id, terms)
    return hf_hub_download(hub_id, name)


def announce_download(hub_id: str, terms: str) -> None:
    """Tell the user what will be downloaded, and make sure that the hub answers."""
    logger.info(f"Downloading the weights of {hub_id}{terms}")
    check_reachable(hub_id)


@contextmanager
def loading_weights(model: str) -> Iterator[None]:
    """Turn any failure in the block into an error that names the ways on."""
    try:
        yield
    except Exception as error:  # each library on the way has errors of its own
        raise UnavailableError(
            f"Cannot load the weights of {model} ({str(error).strip().partition(chr(10))[0]}). "
            "Connect to the internet once, give their file with --set weights=FILE.safetensors, "
            "or train from scratch with --model fastnet."
        ) from error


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
