from functools import cache

import numpy as np
import pytest
import torch

from attune.imaging.template import load_brain_mask, load_template
from attune.models.backbones.morphometry import MorphometryEncoder
from attune.models.layers import template_registration
from attune.models.layers.template_registration import GRAY_LEVEL
from attune.ops.spatial import compute_foreground_mean, warp_volumes
from attune.schema.recipe import Recipe


@cache
def make_encoder(voxel_size=8):
    """Return an encoder fitted to the template brain, and that brain (1, 1, X, Y, Z) with a mean of 1."""
    recipe = Recipe(voxel_size=voxel_size)
    volumes = torch.tensor(load_template(recipe, "t1") * (load_brain_mask(recipe) > 0.5)).float()[None, None]
    volumes /= compute_foreground_mean(volumes)
    encoder = MorphometryEncoder(recipe).eval()
    encoder.fit_input_statistics([volumes])
    return encoder, volumes


def get_inner_mask(encoder):
    return encoder.feature_scale[0] > 0


def shift_volume(volume, axis, voxel_count):
    """Return the volume whose value at x is that of `volume` at x − `voxel_count` along `axis`."""
    displacement = torch.zeros(3, *volume.shape)
    displacement[axis] = -voxel_count / volume.shape[axis]
    return warp_volumes(volume[None, None], displacement)[0, 0]


@pytest.mark.parametrize(("gain", "contrast"), [(0.01, 1), (300, 1), (1, 0.5), (2, 1.8)])
def test_tissue_normalization_is_invariant_to_gain_and_contrast(gain, contrast):
    encoder, volumes = make_encoder()
    registration, volume = encoder.registration, encoder.pool_volumes(volumes)[0]
    gray = volume[registration.gray_mask].median()
    changed = gain * torch.where(volume > gray, gray + contrast * (volume - gray), volume)
    tissues = [mask.flatten().nonzero()[:, 0] for mask in (registration.gray_mask, registration.white_mask)]
    normalized = template_registration._normalize_tissues(torch.stack([volume, changed]).flatten(1), tissues)
    expected, actual = normalized.unflatten(1, volume.shape)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert actual[registration.gray_mask].median() == pytest.approx(GRAY_LEVEL)
    assert actual[registration.white_mask].median() == pytest.approx(1)
    # Interpolation precedes normalization, so the registered images agree only approximately.
    errors = registration(changed[None])[0][0] - registration(volume[None])[0][0]
    assert errors[get_inner_mask(encoder)].abs().mean() < 0.01


@pytest.mark.parametrize("voxel_size", [8, 4])
@pytest.mark.parametrize(("axis", "shift_mm"), [(0, 3), (1, -3), (2, 3)])
def test_registration_recovers_planted_displacement(voxel_size, axis, shift_mm):
    encoder, _ = make_encoder(voxel_size)
    template, mask = encoder.registration.template, get_inner_mask(encoder)
    shifted = shift_volume(template, axis, shift_mm / voxel_size)
    registered, displacement = (result[0] for result in encoder.registration(shifted[None]))
    recovered_fractions = (voxel_size * displacement[:, mask].mean(1) / shift_mm).numpy()
    # The field is smoothed toward that of the background, so it underestimates a uniform shift.
    assert 0.6 < recovered_fractions[axis] < 1.1
    assert np.abs(np.delete(recovered_fractions, axis)).max() < 0.2
    assert (registered - template)[mask].abs().mean() < 0.8 * (shifted - template)[mask].abs().mean()


@pytest.mark.parametrize("voxel_size", [8, 4, 2])
def test_mirroring_twice_is_identity_inside_mask(voxel_size):
    encoder, _ = make_encoder(voxel_size)
    mask, template = get_inner_mask(encoder), encoder.registration.template
    features = torch.randn(1, *encoder.feature_mean.shape, generator=torch.Generator().manual_seed(0))
    if encoder.stride > 1:
        # The cells are not symmetric about the midline, and interpolation is exact only for maps linear in x.
        features = features[:, :, :1] * torch.linspace(-2, 2, features.shape[2])[:, None, None]
    mirrored = encoder.mirror_features(features)
    assert (mirrored - features)[..., mask].abs().mean() > 0.5
    torch.testing.assert_close(encoder.mirror_features(mirrored)[..., mask], features[..., mask])
    # The template is symmetric, and only the displacement along x changes its sign.
    maps, signs = template.expand_as(features), torch.tensor([1, 1, 1, -1, 1, 1, 1])[:, None]
    assert (signs * encoder.mirror_features(maps)[..., mask] - template[mask]).abs().mean() < 0.02


def test_cached_and_uncached_passes_agree():
    encoder, volumes = make_encoder()
    scans = torch.stack([shift_volume(volumes[0, 0], axis, 0.3) for axis in range(3)])[:, None]
    get_cache_entry = template_registration._get_cache_entry
    get_cache_entry.cache_clear()
    uncached = encoder.preprocess_inputs(scans)
    cached = encoder.preprocess_inputs(scans.flip(0)).flip(0)
    assert (get_cache_entry.cache_info().misses, get_cache_entry.cache_info().hits) == (3, 3)
    assert torch.equal(cached, uncached)
    assert not torch.equal(uncached[0], uncached[1])


@pytest.mark.parametrize("head_size", [0.8, 1.25])
def test_head_size_survives_pooling_at_2_mm(head_size):
    encoder, volumes = make_encoder(2)
    assert encoder.stride == 2
    features, mask = encoder.preprocess_inputs(head_size * volumes)[0], get_inner_mask(encoder)
    log_head_size = features[-1, mask] / encoder.feature_scale[-1, mask] + encoder.feature_mean[-1, mask]
    np.testing.assert_allclose(log_head_size.exp(), head_size, rtol=1e-4)


def test_stored_feature_statistics_do_not_depend_on_cohort():
    encoder, volumes = make_encoder()
    other = MorphometryEncoder(Recipe(voxel_size=8))
    other.fit_input_statistics([torch.rand(3, *volumes.shape[1:])])
    torch.testing.assert_close(other.state_dict(), encoder.state_dict(), atol=0, rtol=0)
    assert encoder.preprocess_inputs(volumes).abs().max() < 1e-2


def test_scan_is_registered_independently_of_its_batch():
    encoder, volumes = make_encoder(4)
    scans = torch.stack([shift_volume(volumes[0, 0], axis, 0.5) for axis in range(3)])[:, None]
    expected = encoder.preprocess_inputs(scans)[1:2]
    template_registration._get_cache_entry.cache_clear()
    torch.testing.assert_close(encoder.preprocess_inputs(scans[1:2]), expected, atol=0.03, rtol=0)
