"""Preset names, for code that must not import torch. `attune.presets.registry` resolves them."""

from typing import Annotated

from pydantic import StringConstraints

PresetName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_-]*$", max_length=64)]
BUILTIN_PRESET_NAMES = ("morphometry", "compact", "paper", "unet")
DEFAULT_PRESET = "morphometry"
# The default preset has linear heads only, so attention and priors select this one.
DEFAULT_NETWORK_PRESET = "compact"
