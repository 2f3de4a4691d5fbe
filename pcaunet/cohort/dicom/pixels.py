"""Reading a chosen series' pixels into a volume."""

from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import SimpleITK as sitk
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.pixels import get_decoder, pixel_array

from pcaunet.cohort.b_values import geometric_mean
from pcaunet.cohort.dicom.frames import Frame, Layout, lay_out
from pcaunet.cohort.dicom.study import Stack
from pcaunet.cohort.dicom.tags import DicomFile, Tags, reading
from pcaunet.cohort.header import check_size, checked_grid
from pcaunet.cohort.images import cleaned
from pcaunet.errors import CaseError
from pcaunet.geometry import Array, Volume

_PLAIN = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
_PIXEL_LAYOUT = {
    "number_of_frames": ("NumberOfFrames", 1),
    "rows": ("Rows", 0),
    "columns": ("Columns", 0),
    "samples_per_pixel": ("SamplesPerPixel", 1),
    "bits_allocated": ("BitsAllocated", 0),
    "bits_stored": ("BitsStored", 0),
    "pixel_representation": ("PixelRepresentation", 0),
}
"""pydicom's name for each, its keyword and its default."""
_NEEDS_GDCM = (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit)


def read_stack(stack: Stack) -> tuple[Volume, tuple[str, ...]]:
    """Rescaled float32 with slices rising along the normal, and warnings."""
    layout, images = _read_frames(stack)
    folder = stack.frames[0][0].parent
    if layout.repeats > 1 and stack.b_value is None:
        raise CaseError(f"{stack.name} holds {layout.repeats} volumes", "Name another with --series.", folder)
    grid = checked_grid(layout.grid.size_xyz, layout.grid.affine, folder)
    array = np.empty(grid.shape_zyx, np.float32)
    for index, frames in enumerate(layout.slices):
        if frames:
            array[index] = geometric_mean([images[frame] for frame in frames])
    for index in layout.missing:
        array[index] = (array[index - 1] + array[index + 1]) / 2
    warnings = (f"{stack.name}: {layout.describe_missing()}, and interpolated",) if layout.missing else ()
    volume, repairs = cleaned(Volume(array, grid), folder)
    return volume, (*warnings, *repairs)


def _read_frames(stack: Stack) -> tuple[Layout, dict[Frame, Array]]:
    indices = defaultdict(list)
    for path, index in stack.frames:
        indices[path].append(index)
    images = {}
    for path, wanted in indices.items():
        with reading(path):
            file = DicomFile(path, pixels=True)
            frame_tags, stored = file.frames(), stored_values(file, len(stack.frames))
            for index in wanted:
                frame = Frame.read(frame_tags[index], path, index)
                if frame is None:
                    raise ValueError("it has no position")
                images[frame] = _rescaled(stored[index], frame_tags[index])
    return lay_out(list(images), stack.name), images


def _rescaled(stored: Array, tags: Tags) -> Array:
    """Philips may give a slope only in the real-world value mapping, and it differs from frame to frame."""
    slope, intercept = tags.number("RescaleSlope"), tags.number("RescaleIntercept")
    if slope is None:
        slope, intercept = tags.number("RealWorldValueSlope"), tags.number("RealWorldValueIntercept")
    is_plain = slope in (None, 0, 1) and not intercept
    return stored if is_plain else stored.astype(np.float32) * np.float32(slope or 1) + np.float32(intercept or 0)


def stored_values(file: DicomFile, slices: int = 1) -> Array:
    """By frame, row and column. `slices` is how many the whole volume will have, for the size limit."""
    tags = file.tags
    layout = {name: int(tags.number(keyword) or default) for name, (keyword, default) in _PIXEL_LAYOUT.items()}
    shape = layout["number_of_frames"], layout["rows"], layout["columns"]
    check_size((shape[2], shape[1], max(shape[0], slices)), file.path)
    if tags.text("TransferSyntaxUID") in _PLAIN and tags.has("PixelData"):
        options: dict[str, Any] = {"pixel_keyword": "PixelData", "photometric_interpretation": "MONOCHROME2", **layout}
        array, _ = get_decoder(uid.ExplicitVRLittleEndian).as_array(tags.raw("PixelData"), **options)
    elif file.dataset.file_meta.TransferSyntaxUID in _NEEDS_GDCM:
        array = _decoded_by_gdcm(file.dataset)
    else:
        array = pixel_array(file.dataset)
    return array.reshape(shape)


def _decoded_by_gdcm(dataset: Dataset) -> Array:
    """pydicom's own decoder for these is GPL; SimpleITK carries GDCM.

    That reads only files, and would rescale all frames alike, so it gets a copy of the pixels and nothing else.
    """
    bare = dataset[0x00280002:0x00280104]
    bare.PhotometricInterpretation = "MONOCHROME2"
    bare.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SOPInstanceUID = uid.generate_uid()
    bare["PixelData"] = dataset["PixelData"]
    bare.file_meta = FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = dataset.file_meta.TransferSyntaxUID
    with TemporaryDirectory() as folder:
        path = Path(folder, "pixels.dcm")
        bare.save_as(path, enforce_file_format=True)
        return sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="GDCMImageIO"))
