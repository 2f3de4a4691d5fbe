"""DICOM SEG and RTSTRUCT as labels: which structure is what, and placing it on the scan."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from pcaunet.cohort.case import ReadOptions, Structure
from pcaunet.cohort.dicom.outlines import Outline, regions, segments
from pcaunet.cohort.dicom.study import DicomStudy
from pcaunet.cohort.dicom.tags import DicomFile, reading
from pcaunet.cohort.structures import structure_of
from pcaunet.errors import CaseError
from pcaunet.geometry import Array, Grid, Volume
from pcaunet.scan import PZ, TZ

_SAME_DICE = 0.95
_LEAST_SHARE_INSIDE = 0.5


def read_structures(
    source: Path | DicomStudy, options: ReadOptions, grid: Grid | None, *, sole: Structure | None = None
) -> dict[str, Volume]:
    """uint8 masks by "gland", "zones" and "lesion", for those that the files hold.

    `source` is a SEG or RTSTRUCT file, a folder of them, or a study. Without `grid`, the masks lie on that of the
    first structure. `sole` is what a file's only structure is taken for, if its name tells nothing.
    """
    found: dict[Structure, Array] = {}
    for path in _files(source):
        masks, grid = _read_file(path, options, grid, sole)
        for structure, mask in masks.items():
            if structure in found and structure != "lesion" and not _agree(mask, found[structure]):
                raise CaseError(
                    f"several DICOM files outline the {structure}, and they differ",
                    "Name the one to use in a manifest's gland or zones column.",
                    path,
                )
            found[structure] = found.get(structure, False) | mask
    return {key: Volume(mask.astype(np.uint8), grid) for key, mask in _combined(found).items()} if grid else {}


def _files(source: Path | DicomStudy) -> list[Path]:
    if isinstance(source, DicomStudy):
        return source.label_files()
    return sorted(filter(Path.is_file, source.rglob("[!.]*"))) if source.is_dir() else [source]


def _read_file(
    path: Path, options: ReadOptions, grid: Grid | None, sole: Structure | None
) -> tuple[dict[Structure, Array], Grid | None]:
    with reading(path):
        file = DicomFile(path, pixels=True)
        read_outlines = {"SEG": segments, "RTSTRUCT": regions}.get(file.tags.text("Modality"))
        if read_outlines is None:
            raise CaseError("this file is neither a DICOM SEG nor an RTSTRUCT", "Name the file with the labels.", path)
        outlines = read_outlines(file, grid)
        structures = [structure_of(outline.names, options.structures) for outline in outlines]
        if structures == [None]:
            structures = [sole]
        if not any(structures):
            names = ", ".join(f"'{name}'" for outline in outlines for name in outline.names[:1])
            raise CaseError(
                f"none of the structures has a known name: {names}",
                "Say what they are with --structure NAME=gland, pz, tz, lesion or ignore.",
                path,
            )
        wanted = [(kind, one) for kind, one in zip(structures, outlines, strict=True) if kind and kind != "ignore"]
        drawn = [(structure, outline, outline.draw()) for structure, outline in wanted]
    grid = grid or max((mask.grid for *_, mask in drawn if mask), key=lambda one: np.prod(one.extent_mm), default=None)
    if grid is None:
        return {}, None
    masks: dict[Structure, Array] = defaultdict(lambda: np.zeros(grid.shape_zyx, bool))
    for structure, outline, mask in drawn:
        # An empty lesion structure says that there is none; an empty gland was just never drawn.
        if mask or structure == "lesion":
            masks[structure] |= _placed(mask, outline, grid, path) if mask else False
    return masks, grid


def _placed(mask: Volume, outline: Outline, grid: Grid, path: Path) -> Array:
    index = grid.index_zyx(mask.grid.position_mm(np.argwhere(mask.array)[::7]))
    inside = np.all((index >= -0.5) & (index <= np.subtract(grid.shape_zyx, 0.5)), axis=1)
    if inside.size and inside.mean() < _LEAST_SHARE_INSIDE:
        raise CaseError(
            f"the structure '{outline.names[0]}' lies outside the scan",
            "Check that it was drawn on this examination.",
            path,
        )
    return mask.resampled(grid, "nearest").array


def _agree(first: Array, second: Array) -> bool:
    return bool(2 * np.count_nonzero(first & second) >= _SAME_DICE * (first.sum() + second.sum()))


def _combined(found: dict[Structure, Array]) -> dict[str, Array]:
    """Beside the gland, one zone gives the other. Alone it tells nothing of the rest, so it is left out."""
    masks: dict[str, Array] = {key: mask for key, mask in found.items() if key in ("gland", "lesion")}
    if len(found.keys() & {"gland", "pz", "tz"}) > 1:
        pz = found["pz"] if "pz" in found else found["gland"] & ~found["tz"]
        tz = found["tz"] if "tz" in found else found["gland"]
        masks["zones"] = np.where(pz, np.uint8(PZ), tz * np.uint8(TZ))
    return masks
