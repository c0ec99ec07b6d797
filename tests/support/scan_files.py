"""Write a volume in each supported file format."""

import io
import itertools
import uuid
from itertools import permutations, product

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine
from nibabel.orientations import apply_orientation, inv_ornt_aff
from pydicom import Dataset, dcmwrite, uid

from attune.imaging.volume import Volume, get_voxel_spacing

_instance_numbers = itertools.count()

AXIS_ORDERS = [
    np.column_stack([axes, signs]) for axes in permutations(range(3)) for signs in product((1, -1), repeat=3)
]


def reorder_axes(volume, order):
    affine = volume.affine @ inv_ornt_aff(order, volume.data.shape)
    return Volume(apply_orientation(volume.data, order), affine)


def write_dicom(volume, directory, **tags):
    """Write one file per slice, with random names and no suffix. `tags` override DICOM attributes."""
    directory.mkdir(parents=True, exist_ok=True)
    affine, spacing = np.diag([-1, -1, 1, 1]) @ volume.affine, get_voxel_spacing(volume.affine)
    series = {
        "SOPClassUID": uid.MRImageStorage,
        "Modality": "MR",
        "PatientID": "007",
        "StudyInstanceUID": "1.2.3",
        "SeriesInstanceUID": uid.generate_uid(),
        "SeriesNumber": 3,
        "SeriesDescription": "t1_mprage",
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "ImageOrientationPatient": (affine[:3, :2] / spacing[:2]).T.ravel().round(6).tolist(),
        "PixelSpacing": spacing[1::-1].round(6).tolist(),
        "SliceThickness": round(float(spacing[2]), 6),
    } | tags
    files = []
    for index in range(volume.data.shape[2]):
        dataset = Dataset()
        dataset.set_pixel_data(volume.data[:, :, index].T.astype(np.int16), "MONOCHROME2", 16)
        position = apply_affine(affine, [0, 0, index]).round(4).tolist()
        dataset.update(series | {"InstanceNumber": index + 1, "ImagePositionPatient": position})
        files.append(directory / uuid.uuid4().hex)
        dataset.save_as(files[-1], enforce_file_format=True)
    return files


def _make_nibabel_writer(image_class, name, *, shape=(), header=None, dtype=np.float32):
    def write(volume, directory):
        data = volume.data.reshape(volume.data.shape + shape)
        image = image_class(data.astype(np.float32), volume.affine, header)
        image.set_data_dtype(dtype)
        image.to_filename(directory / name)

    return write


FORMATS = {
    "nii": _make_nibabel_writer(nib.Nifti1Image, "007.nii"),
    "nii.gz": _make_nibabel_writer(nib.Nifti1Image, "007.nii.gz"),
    "NIfTI-2": _make_nibabel_writer(nib.Nifti2Image, "007.nii"),
    "hdr/img": _make_nibabel_writer(nib.Nifti1Pair, "007.hdr"),
    "mgz": _make_nibabel_writer(nib.MGHImage, "007.mgz"),
    "big-endian": _make_nibabel_writer(nib.Nifti1Image, "007.nii", header=nib.Nifti1Header(endianness=">")),
    "scale slope": _make_nibabel_writer(nib.Nifti1Image, "007.nii", dtype=np.int16),
    "4D of one": _make_nibabel_writer(nib.Nifti1Image, "007.nii", shape=(1,)),
    "upper-case NII.GZ": _make_nibabel_writer(nib.Nifti1Image, "007.NII.GZ"),
    "upper-case HDR": _make_nibabel_writer(nib.Nifti1Pair, "007.HDR"),
    "upper-case MGZ": _make_nibabel_writer(nib.MGHImage, "007.MGZ"),
    "DICOM": write_dicom,
}


def write_files(root, contents):
    """Write text or bytes to each relative path in `contents`."""
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def create_dataset(**attributes):
    dataset = Dataset()
    dataset.update({keyword: value for keyword, value in attributes.items() if value is not None})
    return dataset


def write_dicom_headers(
    directory, number, description, *, count=30, implicit_vr=False, preamble=True, **tags
):
    """Write `count` instances without pixel data, and return their paths. A tag that is None is omitted."""
    directory.mkdir(parents=True, exist_ok=True)
    patient_id = tags.get("PatientID", "P01")
    study_uid = tags.get("StudyInstanceUID") or uid.generate_uid(entropy_srcs=[patient_id])
    defaults = {
        "SOPClassUID": uid.MRImageStorage,
        "Modality": "MR",
        "PatientID": patient_id,
        "StudyInstanceUID": study_uid,
        "SeriesInstanceUID": uid.generate_uid(entropy_srcs=[study_uid, str(number)]),
        "SeriesNumber": number,
        "SeriesDescription": description,
        "ImageType": ["ORIGINAL", "PRIMARY", "M", "ND"],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "SliceThickness": 1,
        "EchoTime": 3,
        "Rows": 8,
        "Columns": 8,
    }
    # Encoding is slow, so the instances are copies of one encoding with another UID of the same length.
    template_uid = "1." + "7" * 20
    dataset, stream = create_dataset(**defaults | tags | {"SOPInstanceUID": template_uid}), io.BytesIO()
    if preamble:
        dataset.ensure_file_meta()
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit_vr else uid.ExplicitVRLittleEndian
        )
    dcmwrite(stream, dataset, implicit_vr=implicit_vr, little_endian=True, enforce_file_format=preamble)
    paths = []
    for _ in range(count):
        instance_uid = f"1.1{next(_instance_numbers):019}"
        paths.append(directory / f"IM{instance_uid[-7:]}")
        paths[-1].write_bytes(stream.getvalue().replace(template_uid.encode(), instance_uid.encode()))
    return paths
