"""The bundled model's gland and zones, for training cases that lack their own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from pcaunet.errors import CaseError
from pcaunet.machine import usable_cpus
from pcaunet.plan import Plan
from pcaunet.scan import Labels, Scan


@contextmanager
def outlining(plan: Plan, device: str = "auto") -> Iterator[Callable[[Scan], Labels]]:
    """A function that many threads may call. It gives no labels where the plan wants none or no gland is found."""
    if not plan.bundled_anatomy:
        yield lambda _: Labels()
        return
    from pcaunet.inference.predictor import Predictor

    with Predictor(device=device).shared(usable_cpus()) as predict:

        def outline(scan: Scan) -> Labels:
            try:
                prediction = predict(replace(scan, images={"t2w": scan.t2w}))
            except CaseError:
                return Labels()
            return Labels(gland=prediction.gland, zones=prediction.zones)

        yield outline
