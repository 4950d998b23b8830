import shutil
from contextlib import contextmanager
from xml.etree import ElementTree

import pytest

from fedveil._report import write_report
from fedveil._report.run import write_run_report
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
NOTHING_STICKS_OUT = """() => document.documentElement.scrollWidth <= innerWidth
  && [...document.querySelectorAll(".xtitle, .ytitle, .legend .bg")].every((title) => {
    if (title.closest("[hidden]")) return true;
    const [own, plot] = [title, title.closest(".plot")].map((each) => each.getBoundingClientRect());
    return own.left >= plot.left - 1 && own.right <= plot.right
      && own.top >= plot.top && own.bottom <= plot.bottom;
  })"""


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


def test_an_open_page_keeps_up_with_a_run_and_keeps_the_readers_settings(browser, tmp_path, monkeypatch):
    # Plotly would take seconds for each of the three pages, and the titles tell which round is drawn.
    monkeypatch.setattr(
        "fedveil._report.page.get_plotlyjs", lambda: "Plotly = { react: (p) => (p.on = () => {}) };"
    )
    records = three_rounds([f"c{number}" for number in range(30)])
    write_run_report(write_run(tmp_path, records[:1], finished=False), live=True)
    with browser.new_page() as page:
        page.set_default_timeout(120_000)
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        page.select_option("#view", "relative")
        write_run_report(tmp_path, records[1], live=True)
        page.wait_for_selector("body[data-ready]:has(#live) h3:text-is('Error plane, relative, round 2')")

        assert page.locator("#round-table tbody tr:visible").count() == 25
        page.dispatch_event("#round-title ~ .sign button:text-is('25 of 30 rows. Show all')", "click")
        assert page.locator("#round-table tbody tr:visible").count() == 30

        write_report(write_run(tmp_path, records))
        page.wait_for_selector("body:not(:has(#live)) h3:text-is('Error plane, relative, round 3')")


def test_the_menu_draws_another_attacks_figures_with_names_as_text(sweep):
    sweep.select_option(".choice select >> nth=0", "scale")
    figure = "[data-title='Accuracy against bytes (scale)']"
    sweep.wait_for_selector(f"{figure} .legendtext")
    assert TAG in sweep.locator(f"{figure} .legendtext").all_text_contents()
    assert sweep.is_hidden("[data-title='Accuracy against bytes (no attack)']")


def test_round_time_follows_the_stated_bandwidth_and_latency(sweep):
    sweep.fill("#bandwidth", "10")
    sweep.fill("#latency", "50")
    # 50 s for keys, and ten rounds of 0.6 s and 0.1 s of computing, 2.5 MB at 10 Mbit/s and two round trips.
    expected = [TAG, "78.0", "50.0", "2.800", "0.700", "2.000", "0.100", "2.5 MB", "2"]
    assert sweep.locator("#projection tbody tr:last-child td").all_text_contents() == expected
    sweep.fill("#bandwidth", "0")
    assert sweep.text_content("#projection-title") == "Wall time at 10 Mbit/s and 50 ms"


def test_controls_and_figures_agree_after_going_back(sweep):
    sweep.select_option(".choice select >> nth=0", "scale")
    sweep.fill("#bandwidth", "7")
    sweep.fill("#latency", "9")
    sweep.set_viewport_size({"width": 375, "height": 720})
    sweep.goto("data:text/html,elsewhere")
    sweep.go_back()
    sweep.wait_for_selector("body[data-ready]")
    assert (sweep.input_value("#bandwidth"), sweep.input_value(".choice select >> nth=0")) == ("7", "scale")
    assert sweep.text_content("#projection-title") == "Wall time at 7 Mbit/s and 9 ms"
    assert sweep.is_visible("[data-title='Accuracy against bytes (scale)'] .legend")
    assert sweep.evaluate(NOTHING_STICKS_OUT)
