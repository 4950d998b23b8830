import threading
from xml.etree import ElementTree

import pytest

from fedveil._deploy import server
from fedveil._report import live, write_report
from support.browser import NOTHING_STICKS_OUT, chromium, opened
from support.parties import LIMIT, make_kits, results, start
from support.report_folders import TAG, cell, three_rounds, write_run, write_sweep

ATTACK = "select[name='Data and attack']:visible"
RANGES = "plot => [plot.layout.xaxis.range, plot.layout.yaxis.range]"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def run_page(browser, tmp_path_factory):
    change = {"column": TAG, "before": 1.0, "after": 2.0}
    summary = {"counterfactual_examples": [{"from": "a", "to": "b", "valid": True, "changes": [change]}]}
    records = three_rounds(["ann", TAG, "eve"])
    records[0]["clients"]["ann"] = {"status": "not-sampled", "weight": 0.0}
    folder = write_run(tmp_path_factory.mktemp("run"), records, summary=summary)
    with opened(browser, write_report(folder)) as result:
        yield result


@pytest.fixture(scope="module")
def sweep_page(browser, tmp_path_factory):
    cells = [cell(rule, attack, 0, 0.9, epsilon=2) for rule in ("fbs", TAG) for attack in ("none", "scale")]
    folder = write_sweep(tmp_path_factory.mktemp("sweep"), [each | {"auc": 0.7} for each in cells])
    with opened(browser, write_report(folder)) as result:
        yield result


def checked(opened_page):
    page, troubles = opened_page
    yield page
    assert page.locator("main img, main b").count() == 0
    assert troubles == []


@pytest.fixture
def run(run_page):
    yield from checked(run_page)


@pytest.fixture
def sweep(sweep_page):
    yield from checked(sweep_page)


def zoom(page, figure):
    """Drag over the middle of a figure, and return the new ranges of its axes."""
    before, area = page.eval_on_selector(f"{figure} .plot", RANGES), page.locator(f"{figure} .nsewdrag")
    area.evaluate("area => area.scrollIntoView({block: 'center', behavior: 'instant'})")
    box = area.bounding_box()
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 0.3 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 0.7 * box["height"], steps=2)
    page.mouse.up()
    page.wait_for_selector(".zoombox", state="detached")
    page.evaluate("() => new Promise(requestAnimationFrame)")
    after = page.eval_on_selector(f"{figure} .plot", RANGES)
    assert after != before
    return after


def attackers_point(page):
    traces = page.eval_on_selector("#plane-0 .plot", "plot => plot.data.map(t => [t.customdata, t.x, t.y])")
    return next((x[0], y[0]) for clients, x, y in traces if clients == [2])


def test_the_slider_moves_the_planes_the_table_and_the_distances(run):
    run.select_option("#view", "absolute")
    run.press("#round", "Home")
    assert attackers_point(run) == (0.2, 0.1)
    assert run.text_content("#round-table h3") == "Clients in round 1; 1 not sampled"
    assert run.locator("#round-table td").all_text_contents()[:3] == ["ann", "not sampled", ""]
    run.press("#round", "ArrowRight")
    assert attackers_point(run) == (0.2, 0.2)
    assert run.text_content("#plane-1 h3") == "Counterfactual plane, round 2"
    assert run.eval_on_selector("#distances .plot", "p => p.data[0].z") == [[0, 2, 4], [2, 0, 2], [4, 2, 0]]


def test_the_relative_view_subtracts_the_model_that_the_round_started_from(run):
    run.press("#round", "End")
    run.select_option("#view", "relative")
    assert attackers_point(run) == pytest.approx((0.2 - 0.05, 0.3 - 0.03))


def test_the_axes_can_leave_out_points_that_had_no_weight(run):
    run.select_option("#view", "absolute")
    right_edge = "plot => plot.layout.xaxis.range[1]"
    assert run.eval_on_selector("#plane-0 .plot", right_edge) > 0.2
    run.dispatch_event("#close", "click")
    assert 0.1 < run.eval_on_selector("#plane-0 .plot", right_edge) < 0.2


def test_a_zoom_lasts_until_the_axes_change_their_meaning_or_are_reset(run):
    run.select_option("#view", "absolute")
    whole = run.eval_on_selector("#plane-0 .plot", RANGES)
    zoomed = zoom(run, "#plane-0")
    run.press("#round", "Home")
    run.select_option("#follow", "0")
    assert run.eval_on_selector("#plane-0 .plot", RANGES) == zoomed
    run.select_option("#view", "relative")
    run.select_option("#view", "absolute")
    assert run.eval_on_selector("#plane-0 .plot", RANGES) == whole
    zoom(run, "#plane-0")
    run.locator("#plane-0 [data-title='Reset axes']").dispatch_event("click")
    assert run.eval_on_selector("#plane-0 .plot", RANGES) == whole


def test_a_client_and_a_column_named_like_tags_show_as_text(run):
    run.select_option("#follow", "1")
    assert {TAG, f"followed: {TAG}"} <= set(run.locator("#plane-0 .legendtext").all_text_contents())
    assert run.locator(".ytick text").all_text_contents().count(TAG) == 2
    assert run.text_content("#round-table .followed td") == TAG
    assert TAG in run.locator("figure:has-text('From a to b') td").all_text_contents()


def test_a_figure_is_saved_as_svg_and_png(run):
    saved = {}
    run.select_option("#view", "absolute")
    run.press("#round", "End")
    for kind in ("svg", "png"):
        with run.expect_download() as download:
            run.dispatch_event(f"#plane-0 [data-format={kind}]", "click")
        assert download.value.suggested_filename == f"run-fbs-on-breast-cancer-error-plane-round-3.{kind}"
        saved[kind] = download.value.path().read_bytes()
    assert saved["png"].startswith(b"\x89PNG")
    assert TAG in {
        "".join(text.itertext()) for text in ElementTree.fromstring(saved["svg"]).findall(".//{*}text")
    }


def test_a_heatmap_is_saved_as_vectors_at_one_size_and_nothing_is_cut_off_on_any_screen(run):
    run.select_option("#view", "relative")
    for width in (375, 1280):
        run.set_viewport_size({"width": width, "height": 720})
        run.wait_for_function(NOTHING_STICKS_OUT)
        with run.expect_download() as download:
            run.dispatch_event("[data-title='Weights by client and round'] [data-format=svg]", "click")
        svg = ElementTree.fromstring(download.value.path().read_bytes())
        assert (svg.get("width"), svg.get("height")) == ("800", "228") and not svg.findall(".//{*}image")
        # The attacker's cells are orange.
        assert svg.find(".//{*}path[@fill='rgb(230,159,0)']") is not None


def test_a_deployed_servers_page_keeps_up_and_keeps_the_readers_settings(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(live, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(live, "_PAUSE", 0)
    monkeypatch.setattr("fedveil._report.page.SHOWN_ROWS", 2)
    first_round, seen = threading.Event(), threading.Event()

    def pause_after_the_first_round(record):
        if record["round"] == 2:
            first_round.set()
            seen.wait(LIMIT)
        return []

    monkeypatch.setattr(server, "problems", pause_after_the_first_round)
    kits = make_kits(tmp_path, {"rounds": 2, "aggregation.rule": "fbs", "model.name": "mlp"})
    parties = start(kits, "server", "client-1", "client-2", "client-3")
    assert first_round.wait(LIMIT)
    with opened(browser, kits / "server/run/report.html") as (page, troubles):
        assert page.is_visible("#live") and page.text_content("h1").startswith("Deployed run")
        page.select_option("#view", "relative")
        assert page.locator("#round-table tbody tr:visible").count() == 2
        page.check("#round-table .unfold:has-text('Show all 3 rows') input")
        zoomed = zoom(page, "#plane-0")
        seen.set()
        results(parties)
        page.wait_for_selector(
            "body[data-ready]:not(:has(#live)) h3:text-is('Error plane to first order, relative, round 2')"
        )
        assert page.eval_on_selector("#plane-0 .plot", RANGES) == zoomed
        assert page.locator("#round-table tbody tr:visible").count() == 3
        assert troubles == []


def test_the_menu_draws_another_attacks_figures_with_names_as_text(sweep):
    sweep.select_option(ATTACK, "scale")
    figure = "[data-title='Accuracy against bytes (scale)']"
    sweep.wait_for_selector(f"{figure} .legendtext")
    assert TAG in sweep.locator(f"{figure} .legendtext").all_text_contents()
    assert sweep.is_hidden("[data-title='Accuracy against bytes (no attack)']")


def test_changing_the_metric_keeps_the_attack(sweep):
    sweep.select_option(ATTACK, "scale")
    sweep.select_option("select[name=Metric] >> nth=0", "AUC")
    sweep.wait_for_selector("[data-title='AUC against bytes (scale)'] .legendtext")
    sweep.select_option(ATTACK, "no attack")
    sweep.select_option("select[name=Metric] >> nth=0", "accuracy")
    sweep.wait_for_selector("[data-title='Accuracy against bytes (no attack)'] .legendtext")


def test_round_time_follows_the_stated_bandwidth_and_latency(sweep):
    sweep.fill("#bandwidth", "10")
    sweep.fill("#latency", "50")
    # Ten rounds of 5.6 s and 0.1 s of computing, 2.5 MB at 10 Mbit/s and two round trips.
    expected = [TAG, "78.0", "7.800", "5.700", "2.000", "0.100", "2.5 MB", "2"]
    assert sweep.locator("#projection tbody tr:last-child td").all_text_contents() == expected
    sweep.fill("#bandwidth", "0")
    assert sweep.text_content("#projection h3") == "Wall time at 10 Mbit/s and 50 ms"


def test_controls_and_figures_agree_after_going_back(sweep):
    sweep.select_option(ATTACK, "scale")
    sweep.fill("#bandwidth", "7")
    sweep.fill("#latency", "9")
    sweep.set_viewport_size({"width": 375, "height": 720})
    sweep.goto("data:text/html,elsewhere")
    sweep.go_back()
    sweep.wait_for_selector("body[data-ready]")
    assert (sweep.input_value("#bandwidth"), sweep.input_value(ATTACK)) == ("7", "scale")
    assert sweep.text_content("#projection h3") == "Wall time at 7 Mbit/s and 9 ms"
    assert sweep.is_visible("[data-title='Accuracy against bytes (scale)'] .legend")
    assert sweep.evaluate(NOTHING_STICKS_OUT)
