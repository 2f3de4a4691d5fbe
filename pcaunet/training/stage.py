"""The training loop of one network."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from pcaunet.errors import DivergedError, PcaunetError
from pcaunet.networks.device import compiled, mixed_precision
from pcaunet.networks.unet import UNet
from pcaunet.training.checkpoint import Epoch, Progress, TrainerState
from pcaunet.training.feed import batches_from
from pcaunet.training.losses import loss_and_dice
from pcaunet.training.optimiser import learning_rate, make_optimisers
from pcaunet.training.patches import Batch, Patches
from pcaunet.training.ranks import Ranks
from pcaunet.training.schedule import Budget

log = logging.getLogger(__name__)
CHECKPOINT_SECONDS = 30.0


class StageTrainer:
    def __init__(self, name: str, network: UNet, patches: Patches, checkpoint: Path, ranks: Ranks) -> None:
        self.name, self.patches, self.checkpoint, self.ranks = name, patches, checkpoint, ranks
        self.plan = patches.stage.training
        network = network.on(ranks.device).train()
        scaler = torch.amp.GradScaler(enabled=ranks.device.type == "cuda")
        self.state = TrainerState(network, make_optimisers(self.plan.optimiser, network), scaler, Progress())
        if checkpoint.exists():
            self.state.load(checkpoint)
        self._module: nn.Module = nn.parallel.DistributedDataParallel(network) if ranks.size > 1 else network
        self._recent: list[Tensor] = []

    def train(self, budget: Budget, on_checkpoint: Callable[[], None]) -> Progress:
        before = self.state.progress
        if (done := budget.progress(before.step, before.seconds)) >= 1:
            return before
        if self.plan.compile and self.ranks.device.type == "cuda" and budget.is_long:
            self._module = compiled(self._module)
        if before.step:
            log.info("%s: continuing from step %d.", self.name, before.step)
        step, waiting, saved_at = before.step, before.waiting_seconds, before.seconds
        started = time.monotonic() - before.seconds
        bar = tqdm(
            desc=self.name, total=1.0, initial=done, leave=False, disable=None if self.ranks.is_first else True,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        )  # fmt: skip
        with bar, batches_from(self.patches, step) as batches, _deferred_signals() as signals:
            while done < 1:
                asked_at = time.monotonic()
                batch = next(batches)
                waiting += time.monotonic() - asked_at
                loss = self._step(batch, learning_rate(self.plan.optimiser, done))
                del batch  # Freeing it lets go of the GIL, which is no wait for data.
                step += 1
                seconds, stopping, diverged = self.ranks.largest(
                    time.monotonic() - started, len(signals), not math.isfinite(loss)
                )
                if diverged:
                    raise self._diverged(step)
                done = budget.progress(step, seconds)
                self._update(step=step, seconds=seconds, waiting_seconds=waiting)
                if step % self.plan.steps_per_epoch == 0 or done >= 1:
                    bar.set_postfix_str(self._close_epoch(), refresh=False)
                bar.update(min(done, 1) - bar.n)
                if done >= 1 or stopping or seconds - saved_at >= CHECKPOINT_SECONDS:
                    self.ranks.from_first(lambda: self._save(on_checkpoint))
                    saved_at = seconds
                if stopping:
                    raise KeyboardInterrupt
        return self.state.progress

    def _step(self, batch: Batch, rate: float) -> float:
        inputs, targets, known = batch
        try:
            with mixed_precision(self.ranks.device, self.plan.precision):
                logits = self._module(inputs)
            loss, dice = loss_and_dice(self.plan.loss, self.state.network.outputs, logits, targets, known)
            self.state.scaler.scale(loss).backward()
        except torch.OutOfMemoryError:
            raise PcaunetError(
                f"{self.name}: a batch of {self.plan.batch_size} does not fit in the GPU's memory. "
                "Lower its training.batch_size in plan.json, then train with --restart."
            ) from None
        for optimiser in self.state.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
            self.state.scaler.step(optimiser)
            optimiser.zero_grad()
        self.state.scaler.update()
        self._recent.append(torch.cat([loss.detach()[None], dice]))
        return loss.item()

    def _update(self, **changes: object) -> None:
        self.state.progress = self.state.progress.model_copy(update=changes)

    def _close_epoch(self) -> str:
        loss, *scores = torch.stack(self._recent).nanmean(0).tolist()
        self._recent.clear()
        progress, classes = self.state.progress, self.patches.classes
        dice = {name: score for name, score in zip(classes, scores, strict=True) if math.isfinite(score)}
        epoch = Epoch(step=progress.step, seconds=progress.seconds, loss=loss, dice=dice)
        self._update(epochs=(*progress.epochs, epoch))
        text = f"loss {loss:.3f}" + "".join(f", {name} Dice {score:.2f}" for name, score in dice.items())
        log.debug("%s: step %d, %.0f s: %s", self.name, epoch.step, epoch.seconds, text)
        return text

    def _save(self, on_checkpoint: Callable[[], None]) -> None:
        # A step can ruin the weights while its own loss is still finite.
        if not all(tensor.isfinite().all() for tensor in self.state.network.state_dict().values()):
            raise self._diverged(self.state.progress.step)
        self.state.save(self.checkpoint)
        on_checkpoint()

    def _diverged(self, step: int) -> DivergedError:
        return DivergedError(
            f"{self.name}: the loss or the weights became NaN or infinite at step {step}; checkpoints are kept. "
            f"Lower its training.optimiser.learning_rate in plan.json (now {self.plan.optimiser.learning_rate:g}), "
            "then train with --restart."
        )


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM wait for the end of the step, so the checkpoint never holds half an update."""
    received: list[int] = []
    kinds = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {kind: signal.signal(kind, lambda number, _: received.append(number)) for kind in kinds}
    try:
        yield received
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
