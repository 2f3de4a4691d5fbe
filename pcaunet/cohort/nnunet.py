"""Data sets with a dataset.json: nnU-Net's, with a file for each channel, and the Decathlon's, with 4D files."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, ValidationError, field_validator

from pcaunet.cohort.case import EITHER_ZONE, ReadOptions, Source
from pcaunet.cohort.folders import stem, walk
from pcaunet.cohort.names import NUMBERED
from pcaunet.cohort.roles import Files, role_of
from pcaunet.cohort.structures import structure_of
from pcaunet.errors import PcaunetError
from pcaunet.scan import PZ, TZ

logger = logging.getLogger(__name__)

DESCRIPTION = "dataset.json"


class _Listed(BaseModel):
    images: list[Path]
    label: Path | None = None


class _Description(BaseModel):
    channels: dict[NonNegativeInt, str] = Field(
        validation_alias=AliasChoices("channel_names", "modality"), min_length=1
    )
    labels: dict[str, list[NonNegativeInt]] = Field(default_factory=dict)
    dataset: dict[str, _Listed] = Field(default_factory=dict)
    """nnU-Net's way to name files that lie elsewhere."""
    numTraining: int | None = None

    @field_validator("labels", mode="before")
    @classmethod
    def _values_by_name(cls, labels: Any) -> Any:
        """The Decathlon has it the other way round."""
        if not isinstance(labels, dict):
            return labels
        if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):
            return {name: [key for key in labels if labels[key] == name] for name in labels.values()}
        return {name: values if isinstance(values, list) else [values] for name, values in labels.items()}


def dataset_files(folder: Path, options: ReadOptions) -> Files | None:
    """Of a data set's training cases, or of the part whose folder is given. None for any other folder."""
    if folder.name.startswith(("images", "labels")) and (folder.parent / DESCRIPTION).is_file():
        root, part = folder.parent, folder.name[6:]
    elif (folder / DESCRIPTION).is_file():
        root, part = folder, "Ts" if (folder / "imagesTs").is_dir() and not (folder / "imagesTr").is_dir() else "Tr"
    else:
        return None
    description = _load(root / DESCRIPTION)
    channels, masks = _channels(description), _masks(description, options)
    files: Files = defaultdict(list)
    listed = description.dataset if part == "Tr" else {}
    for case_id, entry in listed.items():
        files[case_id] += [
            (channels[n], Source(path=root / path)) for n, path in enumerate(entry.images) if n in channels
        ]
    for path in [] if listed else _files_in(root / f"images{part}"):
        for case_id, role, source in _images(path, channels, len(description.channels)):
            files[case_id].append((role, source))
    label_paths = [(case_id, root / entry.label) for case_id, entry in listed.items() if entry.label]
    for case_id, path in label_paths or [(stem(path), path) for path in _files_in(root / f"labels{part}")]:
        files[case_id] += [(role, Source(path=path, **how)) for role, how in masks.items()]
    if part == "Tr" and description.numTraining not in (None, len(files)):
        logger.warning("%s counts %d training cases; there are %d.", DESCRIPTION, description.numTraining, len(files))
    if folder == root and part == "Tr" and (test := _files_in(root / "imagesTs")):
        logger.warning("These are the training cases. For the %d test files, give %s.", len(test), root / "imagesTs")
    return dict(files)


def _load(path: Path) -> _Description:
    try:
        return _Description.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        raise PcaunetError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}. Correct it.") from None
    except ValueError as error:
        raise PcaunetError(f"{path} is not valid JSON: {error}. Correct it.") from None


def _files_in(folder: Path) -> list[Path]:
    return walk(folder).images if folder.is_dir() else []


def _channels(description: _Description) -> dict[int, str]:
    """nnU-Net picks a normalisation by a channel's name, so people call T2W "MRI" or "zscore", and ADC "CT"."""
    channels = {}
    for number, name in sorted(description.channels.items()):
        role = "adc" if number and name.upper() == "CT" else role_of(name)
        if role is None and number == 0 and "t2w" not in map(role_of, description.channels.values()):
            role = "t2w"
        if role and role.partition(":")[0] in ("t2w", "adc", "hbv", "dwi"):
            channels[number] = "hbv" if role == "dwi" else role
        else:
            logger.warning("Channel %d, '%s', is not used; the names that are: T2W, ADC and HBV.", number, name)
    return channels


def _images(path: Path, channels: dict[int, str], count: int) -> Iterator[tuple[str, str, Source]]:
    numbered = NUMBERED.fullmatch(stem(path))
    if numbered and int(numbered[2]) < count:
        if role := channels.get(int(numbered[2])):
            yield numbered[1], role, Source(path=path)
        return
    for number, role in channels.items():
        yield stem(path), role, Source(path=path, component=number if count > 1 else None)


def _masks(description: _Description, options: ReadOptions) -> dict[str, dict[str, Any]]:
    """For each of our labels that the one label file holds, the fields of its Source."""
    kinds: dict[str, set[int]] = defaultdict(set)
    for name, values in description.labels.items():
        kind = structure_of((name,), options.structures)
        if kind is None and name != "ignore":
            remedy = f"Pass --structure '{name}=CLASS', with gland, pz, tz, lesion or ignore."
            return {"gland": {"problem": (f"the meaning of the label '{name}' in {DESCRIPTION} is unknown", remedy)}}
        # nnU-Net's own "ignore" marks voxels nobody looked at. It gets no value, so a mask that uses it is refused.
        kinds[kind or "unlabelled"].update(values)
    blank = dict.fromkeys(set().union(*(kinds[kind] for kind in list(kinds) if kind != "unlabelled")), 0)
    lesion, pz, tz = kinds["lesion"], kinds["pz"], kinds["tz"]
    found = {}
    if kinds["gland"] or (pz and tz):
        found["gland"] = dict.fromkeys(kinds["gland"] | pz | tz | lesion, 1)
    if pz and tz:
        found["zones"] = (
            dict.fromkeys(found["gland"], EITHER_ZONE) | dict.fromkeys(pz - tz, PZ) | dict.fromkeys(tz - pz, TZ)
        )
    if lesion:
        found["lesion"] = {value: min(value, 255) for value in lesion}
    return {role: {"values": blank | values} for role, values in found.items()}
