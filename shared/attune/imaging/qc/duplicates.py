"""Detect one scan under two names, including after rescaling, format conversion or defacing."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from attune.imaging.result import PreprocessingResult

_FINGERPRINT_LENGTH = 64
_CHUNK_SIZE = 256
# Maximum distance between unit-norm fingerprints of duplicates. Aligning each copy separately increases it.
_MAX_DISTANCE_PREPROCESSED = 0.05
_MAX_DISTANCE_ALIGNED = 0.2


def compute_fingerprint(local_contrast: NDArray[np.float32]) -> tuple[float, ...]:
    """Return a count sketch of the input at unit norm. Distances between sketches estimate the true distances."""
    # Fingerprints are stored, and NumPy guarantees that RandomState's stream never changes.
    buckets = np.random.RandomState(0).randint(2 * _FINGERPRINT_LENGTH, size=local_contrast.size)
    sums = np.bincount(buckets, weights=local_contrast, minlength=2 * _FINGERPRINT_LENGTH)
    norm = max(float(np.linalg.norm(local_contrast)), 1e-20)
    return tuple(np.round((sums[:_FINGERPRINT_LENGTH] - sums[_FINGERPRINT_LENGTH:]) / norm, 5).tolist())


def find_duplicates(results: Sequence[PreprocessingResult]) -> Iterator[tuple[int, int]]:
    """Yield (index of a duplicate, index of its first occurrence)."""
    fingerprints = np.array([result.fingerprint for result in results]).reshape(-1, _FINGERPRINT_LENGTH)
    fingerprints = (fingerprints - fingerprints[:1]).astype(np.float32)
    squared_norms = (fingerprints**2).sum(axis=1)
    limits = np.array([_MAX_DISTANCE_ALIGNED if r.to_mni else _MAX_DISTANCE_PREPROCESSED for r in results])
    for start in range(0, len(fingerprints), _CHUNK_SIZE):
        stop = start + _CHUNK_SIZE
        products = fingerprints[start:stop] @ fingerprints[:stop].T
        squared_distances = squared_norms[start:stop, None] + squared_norms[:stop] - 2 * products
        first_matches = (squared_distances < limits[start:stop, None] ** 2).argmax(axis=1)
        for index, first_index in enumerate(first_matches, start):
            if first_index < index:
                yield index, int(first_index)


def assign_split_groups(participant_ids: Sequence[str], duplicates: Sequence[tuple[int, int]]) -> list[str]:
    """Return, for each scan, the smallest id among the participants that `duplicates` connect it to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    unique_ids, id_indices = np.unique(participant_ids, return_inverse=True)
    edges = id_indices[np.array(duplicates, dtype=int).reshape(-1, 2)]
    graph = coo_array((np.ones(len(edges)), edges.T), shape=(len(unique_ids), len(unique_ids)))
    components = connected_components(graph, directed=False)[1]
    first_indices = np.unique(components, return_index=True)[1]
    return [str(group) for group in unique_ids[first_indices[components[id_indices]]]]
