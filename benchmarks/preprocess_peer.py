"""A tuned peer for preprocessing: deepbet, N4 on a shrunk image, and greedy. It needs `pip install picsl_greedy`.

python -m benchmarks.preprocess_peer TEMPLATE OUTPUT_DIRECTORY HEAD...

Each core takes its own heads, and no step writes an intermediate file. For each head, this writes the brain on the
grid of TEMPLATE, and an .npz file with its mask and the matrix from MNI coordinates to its own.
"""

import io
import multiprocessing
import os
import sys
from functools import cache, partial
from pathlib import Path

import nibabel as nib
import numpy as np
import SimpleITK as sitk
import torch
from deepbet.bet import BrainExtraction
from picsl_greedy import Greedy3D

_N4_VOXEL_MM, _N4_ITERATIONS = 6, (10, 10, 10)
_RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
_load_extractor = cache(BrainExtraction)


def _convert_image(image: nib.Nifti1Image) -> sitk.Image:
    converted, affine = (
        sitk.GetImageFromArray(image.get_fdata(dtype=np.float32).T),
        _RAS_TO_LPS @ image.affine,
    )
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    converted.SetSpacing(spacing.tolist())
    converted.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    converted.SetOrigin(affine[:3, 3].tolist())
    return converted


def _correct_bias(brain: sitk.Image) -> sitk.Image:
    """Return the corrected brain at about 2 mm."""
    brain = sitk.BinShrink(brain, [max(round(2 / spacing), 1) for spacing in brain.GetSpacing()])
    shrunk = sitk.Shrink(brain, [round(_N4_VOXEL_MM / spacing) for spacing in brain.GetSpacing()])
    n4 = sitk.N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations(_N4_ITERATIONS)
    n4.Execute(shrunk, shrunk > 0)
    return brain * sitk.Exp(-n4.GetLogBiasFieldAsImage(brain))


def preprocess_head(template: str, output_directory: Path, head: Path) -> None:
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    brain, mask, _ = _load_extractor().run(str(head))
    corrected, greedy = _correct_bias(_convert_image(brain)), Greedy3D()
    greedy.execute(
        f"-threads 1 -V 0 -i {template} moving -a -dof 12 -ia-image-centers -n 50x25 -m NCC 2x2x2 -o matrix",
        moving=corrected,
        matrix=None,
        out=io.StringIO(),
    )
    from_mni = np.array(greedy["matrix"])
    in_lps = _RAS_TO_LPS @ from_mni @ _RAS_TO_LPS
    transform = sitk.AffineTransform(in_lps[:3, :3].ravel().tolist(), in_lps[:3, 3].tolist())
    resampled = sitk.Resample(
        sitk.SmoothingRecursiveGaussian(corrected, 1.5), sitk.ReadImage(template), transform
    )
    sitk.WriteImage(resampled, output_directory / head.name)
    canonical_mask = np.asarray(nib.as_closest_canonical(mask).dataobj) > 0
    np.savez(output_directory / f"{head.name}.npz", mask=canonical_mask, from_mni=from_mni)


if __name__ == "__main__":
    template, output_directory, *heads = sys.argv[1:]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.map(partial(preprocess_head, template, Path(output_directory)), map(Path, heads), chunksize=1)
