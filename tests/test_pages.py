"""The pages as a reader meets them, in headless Chromium."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageColor
from report_builders import ALL_AXES, chromium, ellipsoid, model_of, phantom, summary_of

from pcaunet.cohort.case import CaseList
from pcaunet.fingerprint import Fingerprint
from pcaunet.plan import Plan
from pcaunet.preprocessing.cache import fill_cache
from pcaunet.reporting.index import write_index
from pcaunet.reporting.pictures import COLOURS
from pcaunet.reporting.plan_page import write_plan_page
from pcaunet.reporting.report import write_report
from pcaunet.reporting.summary import summarise_failure
from pcaunet.reporting.viewer import Viewer
from pcaunet.run import Run

LESIONS = [((12, 9, -7), (6, 6, 4)), ((-10, -7, 9), (5, 5, 4))]
"""Left, back and low; then right, front and high."""
MODEL = model_of(phantom(), simulated=True)
MARKUP = '<b>x</b><script>document.title = "ran"</script>'


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    """Opens a page, and afterwards checks that it raised no error and asked for nothing but pages."""
    page = browser.new_page(viewport={"width": 1000, "height": 900})
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request))
    page.on("pageerror", lambda error: errors.append(error))
    # A request that the page's own policy blocks shows only here.
    page.on("console", lambda message: errors.append(message.text))

    def open_page(path):
        page.goto(path.as_uri())
        assert "Research use only" in page.inner_text("header")
        return page

    yield open_page
    page.close()
    assert errors == []
    assert {request.url[:5] for request in requests if request.resource_type == "document"} == {"file:"}
    assert all(request.resource_type == "document" or request.url.startswith("data:") for request in requests)


def report_of(prediction, folder):
    write_report(prediction, summary_of(prediction, MODEL), folder / "report.html")
    return folder / "report.html"


def pixels(page, selector):
    return np.asarray(Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("RGB"), int)


def centre(mask):
    """Rightwards and downwards from the picture's middle, as shares of its size."""
    return (np.argwhere(mask).mean(0) / mask.shape - 0.5)[::-1]


def coloured(picture, name):
    return np.abs(picture - ImageColor.getrgb(COLOURS[name])).max(-1) < 50


def column(page, number):
    return page.locator(f"#cases tbody tr:visible td:nth-child({number})").all_inner_texts()


def test_other_axis_orders_give_the_same_pictures():
    def pictures(axes):
        viewer = Viewer.of(phantom(LESIONS, axes=axes))
        return viewer.channels, viewer.layers, viewer.outlines, viewer.marks

    expected = pictures(None)
    assert all(pictures(axes) == expected for axes in ALL_AXES[1::5])


def test_slider_and_rows_show_each_lesion_in_radiological_orientation_with_its_contour_on_it(visit, tmp_path):
    prediction = phantom(LESIONS, axes=ALL_AXES[37])
    page = visit(report_of(prediction, tmp_path))
    width_mm = Viewer.of(prediction).grid.extent_mm[0]
    for number, (centre_mm, _) in enumerate(LESIONS):
        page.locator("#lesions tbody tr").nth(number).click()
        picture = pixels(page, "#hbv")
        expected = np.divide(centre_mm[:2], width_mm)
        assert centre(coloured(picture, "lesion")) == pytest.approx(expected, abs=0.01)
        bright = picture.min(-1) > 200
        bright[:40] = bright[-40:] = bright[:, :40] = bright[:, -40:] = False  # The labels.
        assert centre(bright) == pytest.approx(expected, abs=0.01)
        assert f"z = {33 + centre_mm[2]:.1f} mm" in page.inner_text("#place")
    right, left = (page.locator("#t2w").get_by_text(side, exact=True).bounding_box()["x"] for side in "RL")
    assert right < left

    page.locator("#slice").press("Home")
    assert page.inner_text("#place").startswith("1 of")
    assert not coloured(pixels(page, "#t2w"), "gland").any()
    page.hover("#t2w")
    page.mouse.wheel(0, -100)
    page.get_by_text("2 of").wait_for(timeout=10_000)


def test_layers_and_contours_switch_and_a_hooks_map_keeps_its_own_scale(visit, tmp_path):
    prediction = phantom(LESIONS)
    spot = prediction.gland.with_array(ellipsoid(prediction.grid, (-15, 10, -7), (5, 5, 5)).astype(np.float32))
    maps = {"prior": spot, "gradcam_lesion": spot, MARKUP: spot.with_array(np.where(spot.array, 40, np.nan))}
    page = visit(report_of(replace(prediction, maps=maps), tmp_path))
    for name in ("PZ", "Gland", "Lesion"):
        page.get_by_role("checkbox", name=name).uncheck()
    assert not (np.ptp(pixels(page, "#adc")[40:-40, 40:-40], axis=-1) > 20).any()
    for title, side, top in (("Lesion probability", 1, "1"), ("Grad-CAM, lesion", -1, "1"), (MARKUP, -1, "40")):
        page.get_by_label(title).check()
        x, y = centre(np.ptp(pixels(page, "#adc")[40:-40, 40:-40], axis=-1) > 20)
        assert side * x > 0.1 and y > 0.1
        assert page.inner_text("#high") == top


def test_report_says_what_limits_it_and_keeps_users_text_as_text(visit, tmp_path):
    prediction = phantom(LESIONS, case_id=MARKUP)
    provenance = {
        "t2w": {"made": "given", "series": 4, "description": "<i>t2_tse"},
        "hbv": {"made": "synthesised", "b_value": 1400.0, "fitted_b_values": [50.0, 800.0]},
        "passed_over": [{"series": 3, "description": "t2_cor", "reason": "not axial"}],
    }
    scan = replace(prediction.scan, warnings=(MARKUP,), provenance=provenance)
    page = visit(report_of(replace(prediction, scan=scan), tmp_path))
    assert page.inner_text("h1") == page.inner_text("#warnings li") == MARKUP
    assert page.title().startswith(MARKUP)
    text = page.text_content("main")
    for words in ("simulated scans", "uncalibrated", "threshold is 0.50", "series 4 '<i>t2_tse'", "from b = 50, 800"):
        assert words in text
    assert "series 3 't2_cor': not axial" in text


def test_a_model_of_the_gland_alone_claims_no_absence_of_lesions(visit, tmp_path):
    prediction = phantom()
    scan = replace(prediction.scan, images={"t2w": prediction.scan.t2w})
    prediction = replace(prediction, scan=scan, detection=None, zones=None, probabilities={})
    write_report(prediction, summary_of(prediction, model_of(prediction)), tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    assert page.locator(".panel").count() == 1
    text = page.inner_text("main")
    assert "does not look for lesions" in text
    assert not any(words in text for words in ("simulated", "uncalibrated", "Case score"))


def test_index_puts_doubts_first_sorts_by_value_finds_and_links(visit, tmp_path):
    sizes = {"case10": (24, 19, 21), "case9": (22, 17, 20), "=1+1 #?%": (25, 21, 22), "tiny": (12, 12, 12)}
    predictions = [phantom(gland_radii_mm=radii, case_id=name) for name, radii in sizes.items()]
    report_of(predictions[2], tmp_path / "=1+1 #?%")
    write_index([*(summary_of(one, MODEL) for one in predictions), summarise_failure(MARKUP, "empty")], tmp_path)
    page = visit(tmp_path / "index.html")
    assert column(page, 1)[:2] == [MARKUP, "tiny"]
    assert column(page, 2) == ["failed", "check", "ok", "ok", "ok"]
    assert page.locator("#shift").count() == 0
    assert all(words in page.inner_text("main") for words in ("1 case failed", "simulated scans", "threshold is 0.50"))

    by_size = ["=1+1 #?%", "case10", "case9", "tiny"]
    for expected in (by_size, by_size[::-1]):
        page.get_by_role("button", name="Gland").click()
        assert column(page, 1) == [*expected, MARKUP]
    page.get_by_role("button", name="Case", exact=True).click()
    page.fill("#find", "CASE")
    assert column(page, 1) == ["case9", "case10"]
    page.fill("#find", "")
    page.click("#cases a")
    assert page.inner_text("h1") == "=1+1 #?%"


def test_a_shifted_cohort_of_1500_shows_on_the_first_screen(visit, tmp_path):
    prediction = phantom()
    summary = summary_of(replace(prediction, scan=replace(prediction.scan, high_b=800.0)), MODEL)
    write_index([summary.model_copy(update={"case_id": f"case{number}"}) for number in range(1500)], tmp_path)
    page = visit(tmp_path / "index.html")
    assert "High b-value: median 800 s/mm² against 1400 in training (1,500 of 1,500" in page.inner_text("#shift")
    chart = page.locator(".chart.bad")
    assert chart.get_attribute("data-measure") == "high_b"
    assert chart.bounding_box()["y"] < 700
    assert page.locator("#cases tbody tr").count() == 1500


def test_an_index_of_failures_alone_can_be_read(visit, tmp_path):
    write_index([summarise_failure("a", "the file is empty")], tmp_path)
    assert column(visit(tmp_path / "index.html"), 7) == ["the file is empty"]


def test_plan_page_gives_each_reason_and_each_case_with_odd_ones_first(visit, tiny_run, tmp_path):
    run = Run(tiny_run)
    plan, fingerprint = Plan.load(run.plan_path), Fingerprint.load(run.fingerprint_path)
    cached = fill_cache(CaseList.load(run.cases_path).cases, plan, run.cases_cache, None)
    negative = next(case.case_id for case in fingerprint.cases if not case.positive)
    fingerprint = fingerprint.model_copy(update={"outliers": {negative: (MARKUP,)}})
    write_plan_page(tmp_path / "plan.html", plan, fingerprint, cached, {"0": list(cached)})
    page = visit(tmp_path / "plan.html")
    decisions = page.inner_text("#decisions")
    assert all(reason in decisions for reason in plan.reasons.values())
    assert f"spacing_mm\t{list(plan.spacing_mm)}" in decisions
    assert page.locator("[data-measure=gland_ml] rect").count() > 1
    names = page.locator(".case b").all_text_contents()
    assert names[0] == negative
    assert sorted(names) == sorted(cached)
    assert page.text_content(".case li") == MARKUP
    page.locator(".case img").first.scroll_into_view_if_needed()
    page.locator(".case img").evaluate_all("images => Promise.all(images.slice(0, 2).map(image => image.decode()))")
    first, second = (pixels(page, f".case:nth-child({number}) img") for number in (1, 2))
    redness = [(picture[..., 0] - picture[..., 1] > 70).sum() for picture in (first, second)]
    assert 3 * redness[0] < redness[1]  # JPEG leaves a few red specks beside a blue line.
    assert (first[..., 2] - first[..., 0] > 70).sum() > 100
