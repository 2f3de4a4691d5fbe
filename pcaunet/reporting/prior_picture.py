"""The prior as a picture."""

from pathlib import Path

from pcaunet.files import atomic
from pcaunet.preprocessing.prior import FRAME, Prior

_LEVELS = {"Apex": -0.55, "Mid-gland": 0.0, "Base": 0.55}
"""Heights in gland radii."""


def save_prior_picture(prior: Prior, path: Path, simulated: bool) -> None:
    """Three axial sections and a coronal projection, with the patient's right on the left as in radiology."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Circle

    views = [
        (name, prior.probability[round(FRAME.index_zyx((0, 0, height))[0])], ("A", "P"), (1 - height**2) ** 0.5)
        for name, height in _LEVELS.items()
    ]
    views.append(("Coronal, highest value", prior.probability.max(1)[::-1], ("S", "I"), 1.0))
    reach = FRAME.extent_mm[0] / 2
    figure = Figure(figsize=(12, 3.7), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(views))
    for panel, (name, section, (top, bottom), radius) in zip(panels, views, strict=True):
        image = panel.imshow(
            section, cmap="magma", vmin=0, vmax=prior.peak, extent=(-reach, reach) * 2, interpolation="bilinear"
        )
        panel.add_patch(Circle((0, 0), radius, fill=False, color="white", linestyle=":", linewidth=0.8))
        for letter, x, y in (("R", 0.05, 0.5), ("L", 0.95, 0.5), (top, 0.5, 0.95), (bottom, 0.5, 0.05)):
            panel.text(x, y, letter, color="white", ha="center", va="center", transform=panel.transAxes)
        panel.set_title(name, fontsize=10)
        panel.set_axis_off()
    figure.colorbar(image, ax=panels, label="prior", shrink=0.85, pad=0.01)
    left = (1 + prior.asymmetry) / 2
    figure.suptitle(
        f"Population prior{' from SIMULATED data' if simulated else ''}: μ = {prior.mu:g}, "
        f"lesions known in {prior.lesion_cases} cases, zones in {prior.zone_cases}"
    )
    figure.supxlabel(
        f"Left-right asymmetry {prior.asymmetry:+.3f}: {left:.1%} of the prior lies on the patient's left, "
        f"{1 - left:.1%} on the right. The dotted line is the gland's best ellipsoid.",
        fontsize=10,
    )
    with atomic(path) as partial:
        figure.savefig(partial, format="png")
