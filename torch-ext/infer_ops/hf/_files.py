"""The file that a cache is saved in: safetensors, with a header of JSON. docs/caches.md describes the format."""

import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .._engine.stores.base import LayerSpec
from .._models.layer_kinds import layer_configs, window_sizes

HEADER_KEY = "infer-ops cache"
FORMAT_VERSION = 2  # 1 has no kv_format, latents or snapshots
KINDS = "PagedCache", "OffloadedCache", "CompressedCache"


class Saved(NamedTuple):
    kind: str
    settings: dict[str, Any]
    tensors: dict[str, Tensor]


def write(path: Any, cache_class: type, config: Any, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    kind = next(base.__name__ for base in cache_class.__mro__ if base.__name__ in KINDS)
    target = _target_of(path)
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    header = {
        "version": FORMAT_VERSION,
        "kind": kind,
        "model": model_shape(config),
        "settings": settings,
        "checksum": _checksum(tensors),
    }
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".infer-ops-") as folder:
        partial = Path(folder, "partial")
        partial.touch()
        mode = (target if target.is_file() else partial).stat().st_mode
        safetensors.torch.save_file(tensors, partial, metadata={HEADER_KEY: json.dumps(header)})
        with open(partial, "r+b") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)  # safetensors makes a file that only its owner can read, whatever the umask
        partial.replace(target)


def read(path: Any, config: Any) -> Saved:
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a saved cache is one file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = _read_header(path, file.metadata() or {}, config)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # the file may change later
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a saved cache: {error}") from error
    if "checksum" in header and header["checksum"] != _checksum(tensors):
        raise ValueError(f"{path} is damaged: its tensors are not those that were saved. Copy it or save it again")
    return Saved(header["kind"], header["settings"], tensors)


def model_shape(config: Any) -> dict[str, Any]:
    """What a config must have for saved keys and values to fit it."""
    layer = layer_configs(config)[0]
    heads = getattr(layer, "num_attention_heads", 1)  # Mamba has none
    return {
        "model_type": config.model_type,
        "layers": len(window_sizes(config)),
        "heads": heads,
        "kv_heads": getattr(layer, "num_key_value_heads", None) or heads,
        "head_dim": getattr(layer, "head_dim", None) or layer.hidden_size // heads,
        "hidden_size": layer.hidden_size,
        "windows": window_sizes(config),
    }


def describe_layer(layer: LayerSpec) -> dict[str, Any]:
    return layer._asdict() | {"dtype": str(layer.dtype).removeprefix("torch.")}


def read_layer(fields: dict[str, Any]) -> LayerSpec:
    return LayerSpec(**fields | {"dtype": getattr(torch, fields["dtype"])})


def _target_of(path: Any) -> Path:
    """The file that the new one is to replace. A link stays, and leads to the new one."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save the cache to {path}: there is no folder {target.parent}")
    if target.is_dir():
        raise IsADirectoryError(f"cannot save the cache to {path}: it is a folder, and a saved cache is one file")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save the cache to {path}: it is a pipe or a device, and a saved cache is a file")
    return target


def _checksum(tensors: dict[str, Tensor]) -> int:
    """safetensors checks only a file's length, which a copy that was cut short may have too."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].unsqueeze(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _read_header(path: Any, metadata: dict[str, str], config: Any) -> dict[str, Any]:
    if HEADER_KEY not in metadata:
        raise ValueError(f"{path} is a safetensors file, but not a cache that infer-ops has saved")
    header = json.loads(metadata[HEADER_KEY])
    if header["version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {header['version']}, and this release of infer-ops reads up to "
            f"{FORMAT_VERSION}: upgrade it"
        )
    for name, own in model_shape(config).items():
        if header["model"][name] != own:
            raise ValueError(
                f"{path} was saved from another model shape: its {name} is {header['model'][name]}, and this "
                f"config's is {own}"
            )
    return header
