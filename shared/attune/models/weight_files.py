"""Read weights that were saved outside Attune, without executing code from the file."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from attune.bundle.serialization import MAX_BYTES
from attune.errors import ModelError

_MAX_NESTING_DEPTH = 3
_MAX_LISTED_NAMES = 3


def _iterate_tensors(content: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield ".".join(path), content
    elif isinstance(content, Mapping) and len(path) <= _MAX_NESTING_DEPTH:
        for key, value in content.items():
            yield from _iterate_tensors(value, (*path, str(key)))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a safetensors or PyTorch file. The keys of nested dictionaries are joined by dots.

    Raises:
        ModelError: The file is missing, too large or damaged, or holds objects other than tensors and containers.
    """
    if not path.is_file():
        raise ModelError(f"There is no weights file at {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise ModelError(f"{path} is larger than the limit for weights, {MAX_BYTES // 2**30} GiB.")
    with path.open("rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{"
        stream.seek(0)
        try:
            if is_safetensors:
                return safetensors.torch.load_file(path)
            return dict(_iterate_tensors(torch.load(stream, map_location="cpu", weights_only=True)))
        except Exception as error:  # the unpickler raises many exception types for a file in another format
            raise ModelError(
                f"{path} is damaged, or is neither a safetensors file nor a PyTorch file of plain tensors. A pickled "
                "model or TorchScript is code, and is not loaded: save `model.state_dict()` instead."
            ) from error


def _format_names(names: Collection[str]) -> str:
    remainder = f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(sorted(names)[:_MAX_LISTED_NAMES]) + remainder


def _find_prefix(names: Collection[str], expected_names: Collection[str], key: str | None) -> str:
    """Return the text before the network's own names, such as `state_dict.module.`, or "" if none matches."""
    first_name, start = next(iter(expected_names)), f"{key.rstrip('.')}." if key else ""
    prefixes = [name.removesuffix(first_name) for name in names if f".{name}".endswith(f".{first_name}")]
    prefixes = [prefix for prefix in prefixes if prefix.startswith(start)]
    complete = [prefix for prefix in prefixes if all(prefix + name in names for name in expected_names)]
    if len(complete) > 1 and start not in complete:
        listing = _format_names([prefix.rstrip(".") for prefix in complete])
        raise ModelError(f"it has several sets of weights: {listing}. Choose one with --key.")
    return min(complete or prefixes, key=len, default=start)


def load_external_weights(module: nn.Module, path: Path, key: str | None = None) -> None:
    """Load a file's weights into `module`, whatever dictionaries and name prefixes wrap them.

    Args:
        module: The network, whose every tensor the file must have.
        path: A safetensors file, or a PyTorch file with a state dict.
        key: The start of the names to use, if the file has several sets of weights.

    Raises:
        ModelError: The file cannot be read, or its names, shapes or values do not fit `module`.
    """
    tensors, expected = read_tensors(path), module.state_dict()
    try:
        prefix = _find_prefix(tensors, expected, key)
        state = {
            name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)
        }
        if missing_names := expected.keys() - state.keys():
            raise ModelError(f"it lacks {_format_names([prefix + name for name in missing_names])}.")
        if extra_names := state.keys() - expected.keys():
            raise ModelError(f"the network has no {_format_names(extra_names)}.")
        for name, value in state.items():
            if value.shape != expected[name].shape:
                raise ModelError(
                    f"{name} must have the shape {tuple(expected[name].shape)}, got {tuple(value.shape)}. "
                    "Check the preset and the number of classes."
                )
            if value.layout != torch.strided or not value.isfinite().all():
                raise ModelError(f"{name} must be a dense tensor of finite values.")
    except ModelError as error:
        raise ModelError(f"{path} does not fit the preset's network: {error}") from None
    module.load_state_dict(state)
