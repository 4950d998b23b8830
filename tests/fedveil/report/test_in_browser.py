import shutil
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from fedveil._report import write_report
from support.report_folders import TAG, cell, three_rounds, write_run, write_sweep

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


@contextmanager
def opened(browser, folder):
    """Yield the drawn page, and a list that collects its console errors and requests."""
    address, troubles = write_report(folder).as_uri(), []
    with browser.new_page() as page:
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("pageerror", lambda error: troubles.append(str(error)))
        local = (address, "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(local) or troubles.append(request.url))
        page.goto(address)
        assert troubles == []
        page.wait_for_selector("body[data-ready]")
        yield page, troubles


@pytest.fixture(scope="module")
def run_page(browser, tmp_path_factory):
    change = {"column": TAG, "before": 1.0, "after": 2.0}
    summary = {"counterfactual_examples": [{"from": "a", "to": "b", "valid": True, "changes": [change]}]}
    records = three_rounds(["ann", TAG, "eve"])
    records[0]["clients"]["ann"] = {"status": "not-sampled", "weight": 0.0}
    with opened(browser, write_run(tmp_path_factory.mktemp("run"), records, summary=summary)) as result:
        yield result


@pytest.fixture(scope="module")
def sweep_page(browser, tmp_path_factory):
    cells = [cell(rule, attack, 0, 0.9, epsilon=2) for rule in ("fbs", TAG) for attack in ("none", "scale")]
    with opened(browser, write_sweep(tmp_path_factory.mktemp("sweep"), cells)) as result:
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


def attackers_point(page):
    traces = page.eval_on_selector("#plane-0 .plot", "plot => plot.data.map(t => [t.customdata, t.x, t.y])")
    return next((x[0], y[0]) for clients, x, y in traces if clients == [2])


def test_the_slider_moves_the_planes_the_table_and_the_distances(run):
    run.select_option("#view", "absolute")
    run.press("#round", "Home")
    assert attackers_point(run) == (0.2, 0.1)
    assert run.text_content("#round-title") == "Clients in round 1; 1 not sampled"
    run.press("#round", "ArrowRight")
    assert attackers_point(run) == (0.2, 0.2)
    assert run.text_content("#plane-1 .gtitle") == "Counterfactual plane, round 2"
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


def test_a_client_and_a_column_named_like_tags_show_as_text(run):
    run.select_option("#follow", "1")
    assert {TAG, f"followed: {TAG}"} <= set(run.locator("#plane-0 .legendtext").all_text_contents())
    assert run.locator(".ytick text").all_text_contents().count(TAG) == 2
    assert run.text_content("#round-table .followed td") == TAG
    assert TAG in run.locator("figure:has-text('From a to b') td").all_text_contents()


def test_a_figure_is_saved_as_svg_and_png(run):
    saved = {}
    for kind in ("svg", "png"):
        with run.expect_download() as download:
            run.dispatch_event(f"#plane-0 [data-format={kind}]", "click")
        assert download.value.suggested_filename == f"error-plane.{kind}"
        saved[kind] = download.value.path().read_bytes()
    assert saved["png"].startswith(b"\x89PNG")
    assert TAG in set(ElementTree.fromstring(saved["svg"]).itertext())


def test_the_menu_draws_another_attacks_figures_with_names_as_text(sweep):
    sweep.select_option(".choice select >> nth=0", "scale")
    figure = "[data-title='Accuracy against bytes (scale)']"
    sweep.wait_for_selector(f"{figure} .legendtext")
    assert TAG in sweep.locator(f"{figure} .legendtext").all_text_contents()
    assert sweep.is_hidden("[data-title='Accuracy against bytes (no attack)']")


def test_round_time_follows_the_stated_bandwidth_and_latency(sweep):
    sweep.fill("#bandwidth", "10")
    sweep.fill("#latency", "50")
    # 0.6 s and 0.1 s of computing, 2.5 MB at 10 Mbit/s, and two round trips.
    expected = [TAG, "2.5 MB", "2", "0.700", "2.000", "0.100", "2.800"]
    assert sweep.locator("#projection tbody tr:last-child td").all_text_contents() == expected
    sweep.fill("#bandwidth", "0")
    assert sweep.text_content("#projection-title") == "One round at 10 Mbit/s and 50 ms"
