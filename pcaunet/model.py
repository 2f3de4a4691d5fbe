"""A trained model on disk: a movable folder with no pickle, no path and no case id.

plan.json  card.json  calibration.json  fold_<name>/{weights.safetensors, member.json}
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike
from safetensors import SafetensorError

from pcaunet.documents import Document
from pcaunet.errors import PcaunetError
from pcaunet.files import content_hash, file_hash, write_bytes
from pcaunet.fingerprint import CohortSummary
from pcaunet.geometry import Array
from pcaunet.plan import Plan
from pcaunet.scan import Channel

Weights = dict[str, Array]
ALL = "all"
"""The fold that trains on every case."""
BUNDLED = "bundled"
"""Names the anatomy model in the package, wherever a model's folder is asked for."""
BUNDLED_FOLDER = Path(__file__).parent / BUNDLED
_HALF_FLOAT32_STEP = 2.0**-25
_RAMP_SHARE = 0.005


class Calibration(Document):
    """score ≈ sigmoid(slope × logit(peak) + intercept), fitted on out-of-fold candidates."""

    format_version: Literal[1] = 1
    slope: float
    intercept: float
    threshold: float
    """The operating point, as a calibrated score."""
    hits: int
    false_positives: int
    folds: tuple[str, ...]
    """The folds whose validation cases it was fitted on."""

    @staticmethod
    def logit(peaks: ArrayLike) -> Array:
        """Finite at 0 and 1, and distinct for every float32 near 1."""
        inside = np.clip(np.asarray(peaks, float), _HALF_FLOAT32_STEP, 1 - _HALF_FLOAT32_STEP)
        return np.log(inside / (1 - inside))

    def score(self, peaks: ArrayLike) -> Array:
        """A sigmoid alone is flat in float32 at its ends, where it would tie cases. A slight ramp keeps their order."""
        logit = self.logit(peaks)
        sigmoid = (1 + np.tanh((self.slope * logit + self.intercept) / 2)) / 2
        return (1 - _RAMP_SHARE) * sigmoid + _RAMP_SHARE * (1 + logit / self.logit(1)) / 2


class Card(Document):
    format_version: Literal[1] = 1
    package_version: str
    cohort: CohortSummary
    lesion_values: tuple[int, ...] = ()
    """The label values that counted as lesion in training."""
    predicts_with: Literal["folds", "all"] = "folds"
    """Where the folder holds both numbered folds and fold `all`: the kind that was last asked for."""


class MemberRecord(Document):
    format_version: Literal[1] = 1
    fold: str
    training_key: str
    """A hash of the plan, the cases and the starting weights."""
    steps: dict[str, int]
    seconds: float
    """Its --time, or else what its steps took."""
    population: dict[Channel, tuple[float, float]]
    """Each channel's mean and standard deviation over this fold's training cases."""
    seen_scans: tuple[str, ...]
    """Hashes of the scans that it, or a model that it started from, was trained on."""
    simulated: bool
    """Whether any of those were simulated."""
    weights_hash: str = ""


@dataclass(frozen=True)
class Member:
    """One fold's locator, main network and prior."""

    folder: Path
    record: MemberRecord

    @classmethod
    def load(cls, folder: Path) -> "Member":
        return cls(folder, MemberRecord.load(folder / "member.json"))

    @classmethod
    def save(cls, folder: Path, record: MemberRecord, parts: dict[str, Weights]) -> "Member":
        path = folder / "weights.safetensors"
        tensors = {f"{part}.{name}": array for part, weights in parts.items() for name, array in weights.items()}
        (folder / "member.json").unlink(missing_ok=True)
        write_bytes(path, safetensors.numpy.save({name: array.copy(order="C") for name, array in tensors.items()}))
        # Written last: a member exists once its record does.
        record.model_copy(update={"weights_hash": file_hash(path)}).save(folder / "member.json")
        return cls.load(folder)

    @cached_property
    def _tensors(self) -> Weights:
        path = self.folder / "weights.safetensors"
        try:
            if file_hash(path) == self.record.weights_hash:
                return safetensors.numpy.load_file(path)
            cause = "it is not the file that training wrote"
        except (OSError, SafetensorError) as error:
            cause = str(error)
        raise PcaunetError(f"{path} is damaged: {cause}. Copy the model's folder again.")

    def weights(self, part: Literal["locator", "main", "prior"]) -> Weights:
        prefix = f"{part}."
        return {name.removeprefix(prefix): array for name, array in self._tensors.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Model:
    plan: Plan
    card: Card
    members: tuple[Member, ...]
    calibration: Calibration | None = None

    @classmethod
    def load(cls, folder: Path | str) -> "Model":
        """Opens a model's folder, the run that holds it, or "bundled" where no folder has that name."""
        folder = Path(folder)
        if folder == Path(BUNDLED) and not folder.is_dir():
            folder = BUNDLED_FOLDER
        if (folder / "model").is_dir() and not (folder / "card.json").exists():
            folder /= "model"
        members = tuple(Member.load(path.parent) for path in sorted(folder.glob("fold_*/member.json")))
        if not members or not (folder / "plan.json").exists() or not (folder / "card.json").exists():
            raise PcaunetError(f"{folder} holds no trained model. Give the model folder of a finished pcaunet_train.")
        card = Card.load(folder / "card.json")
        members = tuple(one for one in members if (one.record.fold == ALL) == (card.predicts_with == ALL)) or members
        calibration = Calibration.load(path) if (path := folder / "calibration.json").exists() else None
        if calibration and set(calibration.folds) != {member.record.fold for member in members}:
            calibration = None
        return cls(Plan.load(folder / "plan.json"), card, members, calibration)

    @property
    def simulated(self) -> bool:
        return any(member.record.simulated for member in self.members)

    def has_seen(self, scan_hash: str) -> bool:
        return any(scan_hash in member.record.seen_scans for member in self.members)

    @cached_property
    def identity(self) -> str:
        """Changes whenever a prediction could."""
        documents = (self.card, self.calibration, *(member.record for member in self.members))
        plan = self.plan.model_dump(exclude={"reasons"})
        return content_hash([plan, *(document.model_dump(exclude={"seconds"}) for document in documents if document)])
