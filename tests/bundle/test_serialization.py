import hashlib
import json
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from attune.bundle.serialization import Bundle, deserialize_weights, serialize_weights
from attune.bundle.tensor_io import view_tensors
from attune.errors import ModelError
from tests.support.factories import make_bundle


@pytest.fixture(scope="module")
def bundle():
    return make_bundle()


def hash_file(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def test_saved_bundle_loads_unchanged_with_file_hash_as_id(bundle, tmp_path):
    bundle.save(path := tmp_path / "model.attune")
    loaded = Bundle.load(path)
    assert loaded.id == bundle.id == hash_file(path)
    assert loaded.manifest == bundle.manifest
    np.testing.assert_equal(loaded.tensors, bundle.tensors)


def test_bundle_without_newer_manifest_fields_keeps_bytes_and_id(bundle, tmp_path):
    manifest_text = bundle.manifest.model_dump_json(exclude_defaults=True)
    (original := tmp_path / "original").write_bytes(
        serialize_weights(bundle.tensors, {"attune": manifest_text})
    )
    loaded = pickle.loads(pickle.dumps(Bundle.load(original)))
    loaded.save(copy := tmp_path / "copy")
    assert loaded.id == hash_file(original) == hash_file(copy)


def test_modified_bundle_does_not_reuse_stored_bytes(bundle):
    loaded = Bundle.from_bytes(bundle.to_bytes())
    for modified in (
        loaded.with_manifest(learned=True),
        replace(loaded, manifest=loaded.manifest.replace(learned=True)),
    ):
        assert modified.id != loaded.id
        assert Bundle.from_bytes(modified.to_bytes()).manifest.learned
    with pytest.raises(ValueError, match="read-only"):
        loaded.tensors["diagnosis.bias"][0] = 1


def test_load_holds_file_in_memory_once(bundle, tmp_path):
    Bundle(bundle.manifest, bundle.tensors | {"padding": np.ones(2**22)}).save(path := tmp_path / "model")
    tracemalloc.start()
    try:
        model_id = Bundle.load(path).id
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert model_id == hash_file(path)
    assert peak_bytes < 1.5 * path.stat().st_size


def test_trained_bundle_contains_no_participant_id_or_path(trained_study):
    content = trained_study.file.read_bytes()
    assert b"sub-source" not in content
    assert str(trained_study.data["source"]).encode() not in content


@given(st.permutations(range(3)))
def test_serialize_weights_preserves_values_of_any_memory_layout(axes):
    tensor = np.arange(24.0).reshape(2, 3, 4).transpose(axes)
    assert np.array_equal(deserialize_weights(serialize_weights({"a": tensor}))["a"], tensor)


_ARRAYS = numpy_strategies.arrays(
    st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u1", "u2", "?"]).map(np.dtype),
    numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=3),
)


@given(st.dictionaries(st.sampled_from(["a", "b.weight", "metadata", "é"]), _ARRAYS))
def test_view_tensors_matches_safetensors_library(weights):
    content = serialize_weights(weights, {"key": "value"})
    tensors, metadata = view_tensors(content)
    assert metadata == {"key": "value"}
    assert tensors.keys() == weights.keys()
    for name, expected in safetensors.numpy.load(content).items():
        np.testing.assert_array_equal(tensors[name], expected, strict=True)


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "BF16"},
        {"shape": [3]},
        {"shape": [-1]},
        {"shape": [2**70]},
        {"data_offsets": [4, 8], "shape": [1]},
        {"data_offsets": [0, 4], "shape": [1]},
        {"data_offsets": [0, 2**70]},
    ],
)
def test_from_bytes_rejects_inconsistent_tensor_entry(change):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | change}).encode()
    with pytest.raises(ModelError, match="damaged"):
        Bundle.from_bytes(len(header).to_bytes(8, "little") + header + bytes(8))


@given(st.floats(0, 0.999))
def test_from_bytes_rejects_truncated_file(bundle, fraction):
    content = bundle.to_bytes()
    with pytest.raises(ModelError, match="damaged"):
        Bundle.from_bytes(content[: int(fraction * len(content))])


def test_from_bytes_names_cause_of_rejection(bundle):
    nonfinite = Bundle(bundle.manifest, bundle.tensors | {"diagnosis.bias": np.full(3, np.nan)})
    for content, cause in [
        (pickle.dumps(bundle.tensors), "not a safetensors file"),
        (serialize_weights(bundle.tensors), "no Attune manifest"),
        (serialize_weights(bundle.tensors, {"attune": '{"version": 99}'}), "version 99.*Upgrade Attune"),
        (serialize_weights(bundle.tensors, {"attune": "[]"}), "damaged"),
        (nonfinite.to_bytes(), "not finite"),
    ]:
        with pytest.raises(ModelError, match=cause):
            Bundle.from_bytes(content)
