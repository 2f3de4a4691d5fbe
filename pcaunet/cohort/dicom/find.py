"""Finding the studies in a DICOM tree, and naming them after their folders."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonpath
from pathlib import Path

from pcaunet.cohort.case import ReadOptions, patient_hash
from pcaunet.cohort.dicom.choice import choose
from pcaunet.cohort.dicom.headers import Headers, Holding, series_of
from pcaunet.cohort.dicom.series import Series
from pcaunet.cohort.dicom.study import DicomStudy, Stack
from pcaunet.errors import CaseError
from pcaunet.files import content_hash

logger = logging.getLogger(__name__)

_PLACEHOLDER_ID = re.compile(r"anon(ym(ous|i[sz]ed))?|unknown|none|n/?a|patient ?(id)?|removed|[\W0x]*", re.IGNORECASE)
_EXPORT_FOLDER = re.compile(
    r"dicoms?|dcm|images?|mri?|scans?|resources|files|t2w?|adc|dwi|(st|se|study|series)[ _-]?\d+"
    r"|\d\d[-.]\d\d[-.]\d{4}.*|(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d(\D.*)?|(mr_)?[12](\.\d+){4,}",
    re.IGNORECASE,
)
"""Names that an export gives, and that say nothing of the case."""

Study = list[Holding]


def find_studies(folder: Path, options: ReadOptions) -> list[tuple[str, DicomStudy]]:
    """Every study with its case id. One that cannot be used is listed too, with its problem."""
    root = folder.resolve() if folder.name in ("", "..") else folder.absolute()
    headers = Headers(options).read(root)
    by_uid = defaultdict(list)
    for holding in headers.holdings.values():
        by_uid[holding.patient_id, holding.study_uid].append(holding)
    studies = [copy for study in by_uid.values() for copy in _copies(study)]
    homes = _homes(studies, root)
    damaged = defaultdict(list)
    for path in headers.damaged:
        top = root / path.relative_to(root).parts[0] if path.parent != root else root
        damaged[next((parent for parent in path.parents if parent in homes), top)].append(path)
    for paths in damaged.values():
        logger.warning("%s, such as %s.", _describe(paths), paths[0])
    found = [
        (home, _suffix(study), _study(study, home, damaged.get(home, []), options))
        for study, home in zip(studies, homes, strict=True)
    ]
    found += [(home, "damaged", _unreadable(home, paths)) for home, paths in damaged.items() if home not in homes]
    return sorted(_with_ids(found), key=lambda pair: pair[0])


def find_series(path: Path) -> Stack:
    """The one volume in a series' folder or in a multi-frame file."""
    series = _only_series(path)
    if len(series.by_b) > 1:
        b_values = ", ".join(f"{b_value:g}" for b_value in series.by_b)
        raise CaseError(f"{series.name} holds the b-values {b_values}", "List it as the case's dwi.", path)
    return series.stacks_by_b()[0] if series.kind == "dwi" else series.stack()


def find_dwi(path: Path) -> list[Stack]:
    """The volumes of a diffusion series' folder, by rising b-value."""
    series = _only_series(path)
    if not series.by_b:
        raise CaseError(f"{series.name} has no b-values in its headers", "Export it with its private tags.", path)
    return series.stacks_by_b()


def _only_series(path: Path) -> Series:
    headers = Headers(ReadOptions(), keeps_all=True).read(path)
    if headers.damaged:
        raise CaseError("the DICOM file is damaged or empty", "Export it again.", headers.damaged[0])
    series = [one for one in series_of(list(headers.holdings.values())) if one.frames]
    series = [one for one in series if not one.reason] or series
    if len(series) != 1:
        raise CaseError(
            f"one DICOM image series is needed, but there are {len(series)}",
            "Name one series' folder, or list the whole study in the dicom column.",
            path,
        )
    return series[0]


def _folder_of(study: Study) -> Path:
    with_images = [holding for holding in study if holding.pieces] or study
    return Path(commonpath([holding.folder for holding in with_images]))


def _copies(study: Study) -> Iterator[Study]:
    """A study that was copied into several folders makes a case of each."""
    common = Path(commonpath([holding.folder for holding in study]))
    branches = defaultdict(list)
    for holding in study:
        branches[holding.folder.relative_to(common).parts[:1]].append(holding)
    instances = [{instance for holding in branch for instance in holding.instances} for branch in branches.values()]
    counts = Counter(instance for some in instances for instance in some if None not in instance)
    if len(branches) > 1 and all(any(counts[instance] > 1 for instance in some) for some in instances):
        for branch in branches.values():
            yield from _copies(branch)
    else:
        yield study


def _homes(studies: Sequence[Study], root: Path) -> list[Path]:
    """For each study, the folder that names it: the highest that is one patient's own."""
    chains = [[path for path in (*reversed(_folder_of(one).parents), _folder_of(one)) if path.is_relative_to(root)]
              for one in studies]  # fmt: skip
    patients, copies = defaultdict(set), Counter[tuple[Path, str]]()
    for study, chain in zip(studies, chains, strict=True):
        copies.update((folder, study[0].study_uid) for folder in chain)
        for folder in chain:
            patients[folder].add(_patient_id(study) or study[0].study_uid)
    homes = []
    for study, chain in zip(studies, chains, strict=True):
        own = [path for path in chain if len(patients[path]) == 1 and copies[path, study[0].study_uid] == 1]
        by_patient = [path for path in own if path.name.casefold() == _patient_id(study).casefold()]
        telling = [path for path in own if path != root and not _is_export_folder(path, study)]
        homes.append(next(iter(by_patient + telling + own), chain[-1]))
    return homes


def _is_export_folder(folder: Path, study: Study) -> bool:
    descriptions = {_letters(protocol.description) for holding in study for protocol in holding.pieces} - {""}
    is_series = any(description in _letters(folder.name) for description in descriptions)
    return bool(_EXPORT_FOLDER.fullmatch(folder.name)) or (is_series and folder == study[0].folder)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _patient_id(study: Study) -> str:
    return "" if _PLACEHOLDER_ID.fullmatch(study[0].patient_id) else study[0].patient_id


def _suffix(study: Study) -> str:
    return content_hash(study[0].study_uid)[:8]


def _with_ids(found: Sequence[tuple[Path, str, DicomStudy]]) -> Iterator[tuple[str, DicomStudy]]:
    names = Counter(home.name.casefold() for home, _, _ in found)
    taken = Counter[str]()
    for home, suffix, study in found:
        case_id = home.name if names[home.name.casefold()] == 1 else f"{home.name}_{suffix}"
        taken[case_id] += 1
        yield (case_id if taken[case_id] == 1 else f"{case_id}_{taken[case_id]}"), study


def _study(holdings: Study, home: Path, damaged: Sequence[Path], options: ReadOptions) -> DicomStudy:
    structures = [file for holding in holdings for file in holding.structures]
    study = choose(series_of(holdings), structures, options, patient_hash(_patient_id(holdings) or home.name))
    if not damaged:
        return study
    if study.problem:
        cause, remedy = study.problem
        return study.model_copy(update={"problem": (f"{_describe(damaged)}, and {cause}", remedy)})
    warning = f"{len(damaged)} of the DICOM files in the case's folder cannot be read, so slices may be missing"
    return study.model_copy(update={"warnings": (*study.warnings, warning)})


def _unreadable(home: Path, damaged: Sequence[Path]) -> DicomStudy:
    return DicomStudy(patient=patient_hash(home.name), problem=(_describe(damaged), "Export the study again."))


def _describe(damaged: Sequence[Path]) -> str:
    """For the tables, so without a file's name: exports put the patient's name there."""
    return f"{len(damaged)} of the DICOM files cannot be read"
