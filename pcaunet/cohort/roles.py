"""What a column, a file's suffix or a folder stands for, and how a case is put together from its files."""

import os
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from pcaunet.cohort.case import Case, ReadOptions, Source, patient_hash
from pcaunet.cohort.images import read_header
from pcaunet.errors import CaseError, PcaunetError
from pcaunet.scan import CHANNELS, PZ, TZ

Files = dict[str, list[tuple[str, Source]]]
"""By case id: each file with its role."""

PICAI_ID = re.compile(r"(\d{5})_\d{7}")
VAGUE = "segs?|segmentations?|masks?|labels?"
"""Words for a mask that do not say of what. Alone, they stand for the gland."""
_BIDS_ID = re.compile(r"(sub-[^_]+)_.*")
_LONGEST_ID_BYTES = 200
_NAMES = {
    "t2w": "t2w t2 t2wi t2wtra t2tra t2ax axt2 image images img scan scans",
    "adc": "adc adcmap",
    "hbv": "hbv highb highbvalue calcbval",
    "dwi": "dwi",
    "gland": "gland glands prostate wholegland prostategland wg",
    "zones": "zones zone zonal",
    "lesion": "lesion lesions tumor tumour cancer adctumorreader1",
    "lesion:ai": "lesionai",
    # Prostate158 takes the first reader's outline on ADC as its reference, and names the blank one of a negative.
    "lesion:t2_reader1": "t2tumorreader1",
    "lesion:adc_reader2": "adctumorreader2",
    "prostate158_zones": "t2anatomyreader1",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_PROSTATE158_ZONES = {1: TZ, 2: PZ}


def plain(name: str) -> str:
    """Without what spellings of one name differ in: letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def role_of(name: str) -> str | None:
    """A channel, "dwi", "dwi:B", a key of Case.labels, or None."""
    if found := re.fullmatch(r"\s*lesion\s*:\s*(\S.*?)\s*", name, re.IGNORECASE):
        return f"lesion:{found[1]}"
    name = plain(name)
    if found := re.fullmatch(r"(?:dwib?|b)(0|\d+0)", name):
        return f"dwi:{int(found[1])}"
    name = re.sub(r"(?<=.)(path|file|filename)s?$", "", name)
    if name in _ROLES:
        return _ROLES[name]
    if found := re.fullmatch(r"(t2w?|adc|hbv|dwi)(image|img|scan)", name):
        return _ROLES[found[1]]
    # A mask may also say what it was drawn on, and that it is a mask: t2_lesion_mask.
    found = re.fullmatch(rf"(?:t2w?|adc|hbv|dwi)??(gland|prostate|zones?|zonal|lesions?|tumou?r|)({VAGUE})?", name)
    return _ROLES[found[1] or "gland"] if found and (found[1] or found[2]) else None


def build_case(case_id: str, files: Iterable[tuple[str, Source]], options: ReadOptions, **facts: Any) -> Case:
    """`facts` are further fields of the case."""
    check_id(case_id)
    sources: dict[str, Source] = {}
    for role, source in files:
        if role == "prostate158_zones":
            role, source = "zones", source.model_copy(update={"values": _PROSTATE158_ZONES})
        if role.startswith("dwi:"):
            source = source.model_copy(update={"b_value": float(role[4:])})
        if role in sources:
            other = os.path.relpath(sources[role].path, source.path.parent)
            clash = (f"the case's {role} could be this file or {other}", "Keep one, or write a manifest.")
            source = source.model_copy(update={"problem": clash})
        sources[role] = source
    dwi = [sources.pop(role) for role in list(sources) if role.startswith("dwi")]
    if len(dwi) == 1 and _is_one_volume(dwi[0]):
        sources.setdefault("hbv", dwi.pop())
    facts.setdefault("patient", patient_hash(patient_in_id(case_id) or case_id))
    images = {channel: sources.pop(channel) for channel in CHANNELS if channel in sources}
    return Case(case_id=case_id, images=images, dwi=tuple(dwi), labels=sources, options=options, **facts)


def patient_in_id(case_id: str) -> str | None:
    """PI-CAI's and BIDS' ids start with the patient's."""
    named = PICAI_ID.fullmatch(case_id) or _BIDS_ID.fullmatch(case_id)
    return named[1] if named else None


def _is_one_volume(source: Source) -> bool:
    """A lone diffusion image cannot be fitted: it is what people mean by the high-b image."""
    try:
        return read_header(source).volumes == 1
    except CaseError:
        return False


def check_id(case_id: str) -> None:
    """An id names the case's output folder."""
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in case_id):
        fault = "holds a control character, or bytes that are not UTF-8"
    elif re.search(r"[/\\]|^\.*$", case_id):
        fault = "would leave the output folder"
    elif case_id.casefold() in ("cases.csv", "lesions.csv", "unfinished.csv", "index.html", ".pcaunet"):
        fault = "is the name of an output file"
    elif len(case_id.encode()) > _LONGEST_ID_BYTES:
        fault = f"is longer than {_LONGEST_ID_BYTES} bytes"
    else:
        return
    raise PcaunetError(f"the case id {case_id!r} {fault}. Rename the case.")
