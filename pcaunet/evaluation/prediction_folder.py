"""A folder of predictions, ours or another tool's: which files a case has, and their voxels."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from pcaunet.cohort.case import IMAGE_SUFFIX, Source
from pcaunet.cohort.folders import stem
from pcaunet.cohort.images import read_header, read_volume
from pcaunet.cohort.masks import whole_numbers
from pcaunet.cohort.spreadsheet import read_table
from pcaunet.errors import CaseError, PcaunetError
from pcaunet.geometry import Volume
from pcaunet.scan import PZ, TZ

Output = Literal["gland", "zones", "lesions", "detection_map"]
OUTPUTS: tuple[Output, ...] = get_args(Output)
_NAMED = re.compile(rf"(.+)_({'|'.join(OUTPUTS)})")
_PREDICT_AGAIN = "Predict the case again."


@dataclass(frozen=True, kw_only=True)
class PredictionFolder:
    path: Path
    files: dict[str, dict[str, list[Path]]]
    """By case id and output."""
    flat: frozenset[Path]
    """The files whose name does not say what they hold."""
    failed: dict[str, str] = field(default_factory=dict)
    to_detection_map: Callable[[Volume], Volume] | None = None

    @classmethod
    def open(
        cls, path: Path, case_ids: Collection[str], flat: Output, to_detection_map: Callable[[Volume], Volume] | None
    ) -> "PredictionFolder":
        """Finds <case>/<output>.nii.gz, <case>_<output>.nii.gz and <case>.nii.gz, in any image format."""
        if not path.is_dir():
            raise PcaunetError(f"{path} is not a folder. Give the folder that holds the predictions.")
        known = {unicodedata.normalize("NFC", case_id): case_id for case_id in case_ids}
        files: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        unnamed = set()
        for file in sorted([*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")]):
            if not IMAGE_SUFFIX.search(file.name):
                continue
            name, output = unicodedata.normalize("NFC", stem(file)), str(flat)
            if file.parent != path:
                name, output = unicodedata.normalize("NFC", file.parent.name), name.lower()
            elif name not in known and (named := _NAMED.fullmatch(name)):
                name, output = named.groups()
            else:
                unnamed.add(file)
            if output in OUTPUTS:
                files[known.get(name, name)][output].append(file)
        if not files:
            raise PcaunetError(
                f"{path} holds no predictions. Give the output of pcaunet_predict, "
                "or a folder of <case>/detection_map.nii.gz or <case>.nii.gz files."
            )
        if not files.keys() & case_ids:
            raise PcaunetError(
                f"no prediction in {path} is of a case in the reference: it has '{min(files)}', "
                f"the reference '{min(case_ids)}'. Give the cohort that was predicted, or rename the files."
            )
        return cls(
            path=path,
            files={case_id: dict(named) for case_id, named in files.items()},
            flat=frozenset(unnamed),
            failed=_failed_cases(path / "cases.csv"),
            to_detection_map=to_detection_map,
        )

    def record(self, case_id: str) -> dict[str, Any]:
        """The case.json that pcaunet_predict wrote; empty for another tool."""
        path = self.path / case_id / "case.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (OSError, ValueError, TypeError) as error:
            raise CaseError("the prediction's record cannot be read", _PREDICT_AGAIN, path) from error

    def read(self, case_id: str, outputs: Collection[str], record: dict[str, Any]) -> dict[str, Volume]:
        # An earlier run may have left files behind, so the status is asked first.
        if record.get("status") == "failed" or case_id in self.failed:
            message = str(record.get("message") or self.failed.get(case_id, ""))
            raise CaseError(f"its prediction failed: {message.rstrip('.')}", _PREDICT_AGAIN)
        if case_id not in self.files:
            raise CaseError("there is no prediction", "Predict it, or take it out of the reference.")
        if missing := [output for output in outputs if output not in self.files[case_id]]:
            raise CaseError(f"the prediction lacks {' and '.join(missing)}, which other cases have", _PREDICT_AGAIN)
        return {output: self._read_volume(output, *self.files[case_id][output]) for output in outputs}

    def _read_volume(self, output: str, path: Path, *others: Path) -> Volume:
        if others:
            raise CaseError(f"{others[0].name} is a second {output} of this case", "Remove one.", path)
        source = Source(path=path)
        header = read_header(source)
        if header.doubt:
            raise CaseError(f"the prediction cannot be placed: {header.doubt}", "Give it its scan's header.", path)
        volume = Volume(read_volume(source, header), header.grid)
        if output != "detection_map":
            array, values, _ = whole_numbers(volume.array, f"predicted {output}", source)
            if output == "zones" and not set(values) <= {PZ, TZ}:
                raise CaseError(f"the predicted zones hold {max(values)}", f"Label PZ as {PZ} and TZ as {TZ}.", path)
            return volume.with_array(array)
        if self.to_detection_map and path in self.flat:
            if not np.all((volume.array >= 0) & (volume.array <= 1.001)):
                raise CaseError("the probability map holds values outside 0 to 1", "Give probabilities.", path)
            return self.to_detection_map(volume)
        return volume


def _failed_cases(path: Path) -> dict[str, str]:
    table = read_table(path, lambda row: {"case_id", "status"} <= set(row)) if path.is_file() else None
    rows = [dict(zip(table.columns, row, strict=False)) for row in table.rows.values()] if table else []
    return {row["case_id"].removeprefix("'"): row.get("message", "") for row in rows if row["status"] == "failed"}
