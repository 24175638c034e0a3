"""Find a model's config and safetensors weights in the Hugging Face cache, or download them. It needs no torch."""

import logging
import os
from pathlib import Path
from tempfile import TemporaryFile

from sa_yolo.core.errors import UserError
from sa_yolo.system.offline import import_offline

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"  # the one format that cannot hold code

_logger = logging.getLogger(__name__)


def find_cached_directory(repository: str) -> Path | None:
    """Return the cached directory with both files of `repository`, or None. This makes no request."""
    hub = import_offline("huggingface_hub")
    paths = [hub.try_to_load_from_cache(repository, name) for name in (CONFIG_FILE, WEIGHTS_FILE)]
    if all(isinstance(path, str) for path in paths):
        return Path(paths[0]).parent
    return None


def download_weights(repository: str, licence: str, flag: str, alternative: str) -> Path:
    """Download the config and weights of `repository`. The Hub client owns all retries and timeouts.

    Args:
        repository: The model's name on the Hub.
        licence: Its licence, to log.
        flag: The flag that accepts a local directory instead, for error messages.
        alternative: How to continue without these weights, for error messages.
    """
    hub = import_offline("huggingface_hub")
    cache_directory = hub.constants.HF_HUB_CACHE
    try:
        Path(cache_directory).mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=cache_directory).close()
    except OSError as error:
        variable = "HF_HUB_CACHE" if "HF_HUB_CACHE" in os.environ else "HF_HOME"
        raise UserError(
            f"Cannot download {repository} into {cache_directory} ({error.strerror}). "
            f"Set {variable} to a writable directory, or {alternative}."
        ) from None
    try:
        byte_count = hub.hf_hub_download(repository, WEIGHTS_FILE, dry_run=True).file_size or 0
        _logger.info("Downloading %s (%.0f MB, %s) into %s.", repository, byte_count / 1e6, licence, cache_directory)
        hub.hf_hub_download(repository, CONFIG_FILE)
        return Path(hub.hf_hub_download(repository, WEIGHTS_FILE)).parent
    except Exception as error:  # the errors of the client, its HTTP library and Xet share no narrower base class
        raise UserError(
            f"The pretrained weights {repository} could not be downloaded ({_describe_download_error(error)}). "
            f"Try again, {alternative}, or copy {CONFIG_FILE} and {WEIGHTS_FILE} from "
            f"huggingface.co/{repository} into a directory and pass `{flag} DIRECTORY`."
        ) from None


def _describe_download_error(error: BaseException) -> str:
    """Return the HTTP status, or else the root cause. The client wraps both in a `LocalEntryNotFoundError`."""
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code} {response.reason_phrase}"
    if error.__cause__ is not None:
        return _describe_download_error(error.__cause__)
    return f"{type(error).__name__}: {error}"
