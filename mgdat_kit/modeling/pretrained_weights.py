"""Download and loading of pretrained backbone weights."""

import hashlib
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch

from mgdat_kit.utils.errors import InputError, import_optional

IMAGENET_MIRROR_URL = "https://huggingface.co/timm/{}.tv_in1k/resolve/main/model.safetensors"


def download_weights(urls: Sequence[str]) -> Path:
    """Return the path of the weights in torch's cache, downloading them if necessary.

    `urls` are mirrors of the same weights, in order of preference.
    """
    failures = []
    for url in sorted(urls, key=lambda url: not get_cache_path(url).exists()):
        path = get_cache_path(url)
        if is_valid_weights_file(path):
            return path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path))
        except (OSError, ValueError, HTTPException) as error:
            failures.append(f"{url} ({error})")
            continue
        # torch treats a dropped connection as the end of the file.
        if is_valid_weights_file(path):
            return path
        path.unlink()
        failures.append(f"{url} (the response is truncated or is not a weights file)")
    raise InputError(
        f"could not download {' or '.join(failures)}. Pass --weights FILE or --weights none"
    )


def get_cache_path(url: str) -> Path:
    file_name = url.split("?")[0].rsplit("/", 1)[-1]
    if not url.startswith("https://download.pytorch.org/"):  # Its file names are already unique.
        file_name = f"{hashlib.sha256(url.encode()).hexdigest()[:12]}-{file_name}"
    return Path(torch.hub.get_dir(), "checkpoints", file_name)


def is_valid_weights_file(path: Path) -> bool:
    try:
        load_tensors(path, "a weights file")
    except InputError as error:
        if isinstance(error.__cause__, ImportError):  # safetensors is not installed
            raise
        return False
    return True


def load_tensors(path: Path, description: str, mmap: bool = False) -> Any:
    """Load a .safetensors or torch file onto the CPU, without executing code from it.

    `description` names the expected content in the error message, such as "a weights file".
    With `mmap`, tensors are read from the file on first use.
    """
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    safetensors = None
    if path.suffix == ".safetensors":
        safetensors = import_optional("safetensors.torch", "safetensors", f"Reading {path}")
    try:
        if safetensors:
            return safetensors.load_file(path)
        return torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # Each kind of corruption raises a different type.
        raise InputError(f"{path} is truncated, corrupt or not {description}") from error
