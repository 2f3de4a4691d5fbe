"""The whole state of one network's training, as one object and one file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import Field
from safetensors import SafetensorError, safe_open

from pcaunet.documents import Document
from pcaunet.errors import PcaunetError
from pcaunet.files import write_bytes
from pcaunet.networks.unet import UNet


class Epoch(Document):
    step: int
    seconds: float
    loss: float
    dice: dict[str, float]
    """Soft Dice on the training patches, by class."""


class Progress(Document):
    format_version: Literal[1] = 1
    step: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    """The part of `seconds` in which the network waited for data."""
    epochs: tuple[Epoch, ...] = ()
    scaler: dict[str, Any] = Field(default_factory=dict)


@dataclass
class TrainerState:
    network: UNet
    optimisers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler
    progress: Progress

    def save(self, path: Path) -> None:
        tensors = {f"network/{name}": tensor for name, tensor in self.network.state_dict().items()}
        for number, optimiser in enumerate(self.optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{name}": tensor for name, tensor in state.items()}
        progress = self.progress.model_copy(update={"scaler": self.scaler.state_dict()})
        stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        write_bytes(path, safetensors.torch.save(stored, {"progress": progress.model_dump_json()}))

    def load(self, path: Path) -> None:
        self.progress = read_progress(path)
        groups: dict[str, dict[str, torch.Tensor]] = {}
        for key, tensor in safetensors.torch.load(path.read_bytes()).items():
            group, _, name = key.rpartition("/")
            groups.setdefault(group, {})[name] = tensor
        self.network.load_state_dict(groups.pop("network"))
        for number, optimiser in enumerate(self.optimisers):
            state = {int(key.split("/")[1]): own for key, own in groups.items() if key.startswith(f"{number}/")}
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        if self.progress.scaler:
            self.scaler.load_state_dict(self.progress.scaler)


def read_progress(path: Path) -> Progress:
    if not path.exists():
        return Progress()
    try:
        with safe_open(path, "pt") as file:
            return Progress.parse(json.loads(file.metadata()["progress"]), str(path))
    except SafetensorError as error:
        raise PcaunetError(
            f"the checkpoint {path} is damaged: {error}. Delete it to train that network anew."
        ) from None
