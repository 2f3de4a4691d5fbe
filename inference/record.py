"""case.json: what became of one case, and what that was made from."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pcaunet.cohort.case import Case
from pcaunet.documents import Document
from pcaunet.files import content_hash
from pcaunet.inference.ledger import Hashes

RECORD = "case.json"
_NOT_INPUT: Any = {
    "labels": True,
    "cspca": True,
    "patient": True,
    "dicom": {"structures"},
    "options": {"labels_by", "lesion_values", "structures"},
}


class Recipe(Document):
    """Equal recipes give equal results."""

    inputs: str
    model: str
    settings: str
    package_version: str


class CaseRecord(Document):
    format_version: Literal[1] = 1
    case_id: str
    status: Literal["ok", "failed"]
    message: str = ""
    simulated: bool
    """Whether the scan is simulated, or a model learned from simulated scans."""
    seen_in_training: bool | None = None
    provenance: dict[str, Any] = Field(default_factory=dict)
    notes: dict[str, Any] = Field(default_factory=dict)
    summary: dict[str, Any]
    """All that the cohort's tables and index need."""
    hashes: Recipe


def inputs_hash(case: Case, hashes: Hashes) -> str:
    """Of the images' contents and how they are read. Labels play no part, nor does where the files lie."""
    facts = json.dumps(case.model_dump(exclude=_NOT_INPUT), default=_without_place)
    return content_hash([facts, [hashes.of(path) for path in case.image_files()]])


def _without_place(_: Path) -> None:
    return None
