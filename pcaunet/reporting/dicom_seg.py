"""Structures as a DICOM Segmentation."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code

from pcaunet.cohort.dicom.structures import MAKER
from pcaunet.reporting.dicom_objects import Origin, SourceSeries, Structure

_SERIES_NUMBER = 9901
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")


def build(structures: Sequence[Structure], source: SourceSeries, origin: Origin) -> Dataset:
    """Binary segments, since the gland, its zones and lesions overlap."""
    # Each segment stays contiguous, which is how highdicom reads them.
    masks = np.moveaxis(np.stack([structure.mask for structure in structures]), 0, -1)
    headers = source.headers
    geometry: dict[str, Any] = {}
    if None in source.slices:
        # An interpolated slice has no source image, so the planes are stated.
        pixel_x_mm, pixel_y_mm, step_mm = source.grid.spacing_mm
        positions = source.grid.position_mm([(index, 0, 0) for index in range(len(masks))])
        geometry = {
            "plane_positions": [hd.PlanePositionSequence("PATIENT", position.tolist()) for position in positions],
            "pixel_measures": hd.PixelMeasuresSequence((pixel_y_mm, pixel_x_mm), step_mm, step_mm),
        }
    elif "PerFrameFunctionalGroupsSequence" in headers[0] and len(headers) == 1:
        by_frame = np.zeros((headers[0].NumberOfFrames, *masks.shape[1:]), bool)
        by_frame[[frame for _, frame in filter(None, source.slices)]] = masks
        masks = by_frame
    segmentation = hd.seg.Segmentation(
        source_images=headers,
        pixel_array=masks,
        segmentation_type="BINARY",
        segment_descriptions=[_description(number, one, origin) for number, one in enumerate(structures, start=1)],
        omit_empty_frames=bool(masks.any()),
        content_label=origin.label,
        content_description=origin.title,
        **geometry,
        **origin.series_arguments(_SERIES_NUMBER),
    )
    segmentation.ContentQualification = "RESEARCH"
    segmentation.ImageComments = origin.notice
    return segmentation


def _description(number: int, structure: Structure, origin: Origin) -> hd.seg.SegmentDescription:
    algorithm = hd.AlgorithmIdentificationSequence(origin.algorithm, _ARTIFICIAL_INTELLIGENCE, version(MAKER))
    description = hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=structure.name,
        segmented_property_category=structure.category,
        segmented_property_type=structure.code,
        algorithm_type="AUTOMATIC",
        algorithm_identification=algorithm,
        display_color=hd.color.CIELabColor.from_rgb(*structure.colour_rgb),
    )
    description.SegmentDescription = f"{structure.note} {origin.notice}".strip()
    return description
