"""What readers call the channels and the measures."""

CHANNEL_TITLES: dict[str, str] = {"t2w": "T2W", "adc": "ADC", "hbv": "High-b"}
CLASS_TITLES: dict[str, str] = {"gland": "Gland", "pz": "PZ", "tz": "TZ", "lesion": "Lesion"}
ADC_UNIT = "×10⁻⁶ mm²/s"

MEASURES: dict[str, tuple[str, str]] = {
    **{f"{name}_ml": (f"{title} volume", "mL") for name, title in CLASS_TITLES.items()},
    "high_b": ("High b-value", "s/mm²"),
    "hbv_weighting": ("Weighting seen in high-b", "s/mm²"),
    "adc_median": ("ADC around the gland", ADC_UNIT),
    **{
        f"{channel}_{name}_mm": (f"{title} {words}", "mm")
        for channel, title in CHANNEL_TITLES.items()
        for name, words in (("in_plane", "pixel size"), ("slice", "slice spacing"))
    },
    "t2w_median": ("T2W around the gland", ""),
    "hbv_median": ("High-b around the gland", ""),
    "lesion_reach_mm": ("Lesion reach beyond the gland's box", "mm"),
    "obliquity_degrees": ("Slice tilt", "°"),
    **{
        f"{name}_{axis}_mm": (f"{title}, {axis}", "mm")
        for name, title in (
            ("field_of_view", "Field of view"),
            ("gland_extent", "Gland extent"),
            ("gland_offset", "Gland offset from the centre"),
        )
        for axis in "xyz"
    },
    "diffusion_shift_mm": ("T2W–DWI shift", "mm"),
    "gland_at_edge": ("Gland at the scan's edge", ""),
    "gland_fill": ("Gland's share of its box", ""),
    "gland_elongation": ("Gland elongation", ""),
    "gland_certainty": ("Gland certainty", ""),
    "member_agreement": ("Agreement between folds", "Dice"),
}
"""A title and a unit for each measure, in the order that pages show them."""


def describe(measure: str) -> tuple[str, str]:
    return MEASURES.get(measure, (measure, ""))


def rounded(value: float) -> str:
    """Three significant digits, or the whole number."""
    return f"{value:.0f}" if abs(value) >= 100 else f"{round(value, 4) + 0.0:.3g}"
