import hashlib
import json

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from attune.bundle.serialization import Bundle, serialize_weights
from attune.bundle.tensor_io import view_tensors
from attune.errors import ModelError
from tests.support.factories import make_bundle


@pytest.fixture(scope="module")
def bundle():
    return make_bundle()


def serialize_version_1(manifest, tensors):
    return serialize_weights(tensors, {"attune": manifest.model_dump_json()})


def get_data_offset(content):
    return 8 + int.from_bytes(content[:8], "little")


def zero_tensor_data(content):
    return content[: get_data_offset(content)].ljust(len(content), b"\0")


def test_load_rejects_zeroed_tensors(bundle, tmp_path):
    (path := tmp_path / "model.attune").write_bytes(zero_tensor_data(bundle.to_bytes()))
    with pytest.raises(ModelError, match=r"model\.attune is damaged: .* checksum"):
        Bundle.load(path)


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7), st.booleans())
def test_from_bytes_rejects_flipped_bit(bundle, fraction, bit, in_header):
    content = bytearray(bundle.to_bytes())
    offset = int(fraction * (get_data_offset(content) if in_header else len(content)))
    assume(content[offset] != ord(" "))  # header padding is not content
    content[offset] ^= 1 << bit
    with pytest.raises(ModelError):
        Bundle.from_bytes(bytes(content))


@pytest.mark.parametrize(
    ("old", "new"), [(b"0.25", b"0.95"), (b'"F32"', b'"I32"'), (b"scanner.unit", b"scanner.unix")]
)
def test_from_bytes_rejects_changed_header_that_still_parses(bundle, old, new):
    with pytest.raises(ModelError, match="checksum"):
        Bundle.from_bytes(bundle.to_bytes().replace(old, new, 1))


def test_from_bytes_rejects_version_2_without_checksum(bundle):
    header = json.loads(view_tensors(bundle.to_bytes())[1]["attune"]) | {"checksum": None}
    with pytest.raises(ModelError, match="checksum"):
        Bundle.from_bytes(serialize_weights(bundle.tensors, {"attune": json.dumps(header)}))


def test_version_1_bundle_keeps_id_and_is_upgraded_when_modified(bundle):
    tensors = bundle.tensors | {"auxiliary.weight": np.zeros_like(bundle.tensors["auxiliary.weight"])}
    content = serialize_version_1(bundle.manifest, tensors)
    loaded = Bundle.from_bytes(content)
    assert (loaded.id, loaded.manifest) == (hashlib.sha256(content).hexdigest()[:16], bundle.manifest)
    _, metadata = view_tensors(loaded.with_manifest(learned=True).to_bytes())
    assert json.loads(metadata["attune"])["version"] == 2


@pytest.mark.parametrize("preset", ["compact", "paper"])
def test_from_bytes_rejects_zeroed_version_1_bundle(preset):
    bundle = make_bundle(preset)
    with pytest.raises(ModelError, match="all zeros"):
        Bundle.from_bytes(zero_tensor_data(serialize_version_1(bundle.manifest, bundle.tensors)))


@pytest.mark.parametrize("name", ["diagnosis.weight", "encoder.tissue.precision", "encoder.scanner.unit"])
def test_from_bytes_rejects_version_1_bundle_with_one_zeroed_tensor(bundle, name):
    tensors = bundle.tensors | {name: np.zeros_like(bundle.tensors[name])}
    with pytest.raises(ModelError, match=f"{name}' is all zeros"):
        Bundle.from_bytes(serialize_version_1(bundle.manifest, tensors))
