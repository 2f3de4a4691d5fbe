"""Folds by patient, stratified."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from pcaunet.errors import PcaunetError
from pcaunet.fingerprint import CaseFingerprint
from pcaunet.run import Fold, Splits


def make_splits(cases: Sequence[CaseFingerprint], folds: int, seed: int) -> Splits:
    """Patients are sorted by cancer, by which labels they have and by gland size, then dealt out a round at a time."""
    patients = _patients(cases)
    if folds < 2:
        raise PcaunetError(f"--folds is {folds}, but cross-validation needs 2. To train on every case, use --fold all.")
    if len(patients) < folds:
        remedy = f"Pass --folds {len(patients)}, or add patients." if len(patients) > 1 else "Add patients."
        raise PcaunetError(f"{folds} folds need {folds} patients, and the cohort has {len(patients)}. {remedy}")
    strata = defaultdict(list)
    for patient in patients:
        labelled = tuple(sorted({name for case in patient for name in case.volumes_ml}))
        strata[any(case.positive for case in patient), labelled].append(patient)

    random = np.random.default_rng(seed)
    validation: list[list[str]] = [[] for _ in range(folds)]
    dealt = np.zeros(folds)
    for _, stratum in sorted(strata.items()):
        stratum.sort(key=lambda patient: (patient[0].volumes_ml.get("gland", 0), patient[0].case_id))
        for start in range(0, len(stratum), folds):
            emptiest_first = np.argsort(dealt + random.random(folds))
            for fold, patient in zip(emptiest_first, stratum[start : start + folds], strict=False):
                validation[fold] += [case.case_id for case in patient]
                dealt[fold] += 1
    everyone = {case.case_id for case in cases}
    return Splits(
        folds=tuple(Fold(train=tuple(sorted(everyone - set(ids))), validation=tuple(sorted(ids))) for ids in validation)
    )


def _patients(cases: Sequence[CaseFingerprint]) -> list[list[CaseFingerprint]]:
    """One scan under two patient ids makes them one patient."""
    same = DisjointSet([key for case in cases for key in (case.patient, case.scan_hash)])
    for case in cases:
        same.merge(case.patient, case.scan_hash)
    patients = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.case_id):
        patients[same[case.patient]].append(case)
    return list(patients.values())
