"""Lookup of presets by name: built in, registered in this process, or installed as an entry point.

Only `get_preset` and its callers import torch, or any code of another package.
"""

from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from attune.errors import ArgumentError, ModelError
from attune.schema.preset_name import BUILTIN_PRESET_NAMES

if TYPE_CHECKING:
    from attune.presets.preset import Preset
    from attune.schema.manifest import Manifest
    from attune.schema.recipe import Recipe

ENTRY_POINT_GROUP = "attune.presets"

# The presets that have been registered or loaded.
_PRESETS: dict[str, "Preset"] = {}


class PresetNotInstalledError(ModelError):
    """Raised when a model's preset is missing, or its package cannot be loaded."""

    code = "preset_not_installed"


def _find_entry_points(name: str) -> list[EntryPoint]:
    return [] if name in BUILTIN_PRESET_NAMES else list(entry_points(group=ENTRY_POINT_GROUP, name=name))


def _get_package_name(entry_point: EntryPoint) -> str:
    return entry_point.dist.name if entry_point.dist else entry_point.module


def list_preset_names() -> list[str]:
    return sorted({*BUILTIN_PRESET_NAMES, *_PRESETS, *entry_points(group=ENTRY_POINT_GROUP).names})


def is_preset_available(name: str) -> bool:
    """Return whether `name` is built in, registered or installed. No package is imported."""
    return name in BUILTIN_PRESET_NAMES or name in _PRESETS or bool(_find_entry_points(name))


def get_preset_package(name: str) -> str | None:
    """Return the installed distribution that provides the preset, or None if there is none."""
    return next(map(_get_package_name, _find_entry_points(name)), None)


def register_preset(preset: "Preset") -> None:
    """Make `preset` available under its name in this process.

    Raises:
        ArgumentError: A preset of that name is already available.
    """
    if is_preset_available(preset.name):
        raise ArgumentError(f"A preset named {preset.name!r} is already registered. Choose another name.")
    _PRESETS[preset.name] = preset


def _load_preset(name: str) -> "Preset":
    from attune.presets.builtin import BUILTIN_PRESETS
    from attune.presets.preset import Preset

    if name in BUILTIN_PRESET_NAMES:
        return next(preset for preset in BUILTIN_PRESETS if preset.name == name)
    if not (candidates := _find_entry_points(name)):
        raise ArgumentError(f"preset must be one of {', '.join(list_preset_names())}, got {name!r}.")
    packages = " and ".join(sorted(map(_get_package_name, candidates)))
    if len(candidates) > 1:
        raise PresetNotInstalledError(f"{packages} each provide the preset {name!r}. Uninstall all but one.")
    failure = f"The package {packages} cannot provide the preset {name!r}"
    try:
        preset = candidates[0].load()
    except (Exception, SystemExit) as error:  # importing another package can raise anything
        raise PresetNotInstalledError(
            f"{failure}: {type(error).__name__}: {error}. Reinstall it with its dependencies."
        ) from error
    if not isinstance(preset, Preset) or preset.name != name:
        actual = f"one named {preset.name!r}" if isinstance(preset, Preset) else f"a {type(preset).__name__}"
        raise PresetNotInstalledError(
            f"{failure}: {candidates[0].value} must be an attune.Preset of that name, got {actual}."
        )
    return preset


def get_preset(name: str) -> "Preset":
    """Return the preset that a user selected. Of the installed packages, only the preset's own is imported.

    Raises:
        ArgumentError: No preset has this name.
        PresetNotInstalledError: The preset's package is broken.
    """
    if name not in _PRESETS:
        _PRESETS[name] = _load_preset(name)
    return _PRESETS[name]


def get_model_preset(manifest: "Manifest") -> "Preset":
    """Return the preset that a model was trained with.

    Raises:
        PresetNotInstalledError: That preset is not installed, or its package is broken.
    """
    name, package = manifest.architecture.preset, manifest.architecture.package
    if not is_preset_available(name):
        fix = (
            f"Install the package {package}, from a source that you trust."
            if package
            else "Install the package that provides it, or the version of Attune that trained the model."
        )
        raise PresetNotInstalledError(
            f"The model needs the preset {name!r}, but the installed presets are "
            f"{', '.join(list_preset_names())}. {fix}"
        )
    return get_preset(name)


def get_preset_recipe(name: str, voxel_size: float | None = None) -> "Recipe":
    """Return the preset's recipe, with `voxel_size` in mm if it is given."""
    recipe = get_preset(name).recipe
    return recipe if voxel_size is None else recipe.replace(voxel_size=voxel_size)
