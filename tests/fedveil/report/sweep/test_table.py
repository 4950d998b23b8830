import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from fedveil._report import write_report
from fedveil._report.sweep.typesetting import latex_text
from support.report_folders import cell, write_sweep

HOSTILE = r"[1em] a_b % & \input{x} | <b> *c* $d$ #^~ `e` ![f](g) www.h.org Zürich Łódź 医院"


def tables(folder, cells):
    write_report(write_sweep(folder, cells))
    return (folder / "table.md").read_text(), (folder / "table.tex").read_text()


def run(rule, scheme, rate, seed, cpu, size, epsilon=None):
    own = cell(rule, "none", seed, 0.8 + seed / 100, cpu=cpu, epsilon=epsilon) | {"bytes": size}
    return {"encryption.scheme": scheme, "training.learning_rate": rate} | own


def test_each_cost_is_a_multiple_of_the_unprotected_setup_with_the_same_rule(tmp_path):
    setups = [
        ("fbs", "ckks", 0.2, 250, 6e8),
        ("fbs", "none", 0.2, 0.5, 5e5),
        ("krum", "none", 0.2, 0.25, 5e5),
        ("fbs", "none", 0.8, 1, 5e5, 2.91),
        ("krum", "ckks", 0.2, 25, 5e7),
        ("median", "ckks", 0.2, 9, 5e7),
    ]
    cells = [run(*setup[:3], seed, *setup[3:]) for setup in setups for seed in (0, 1)]
    markdown, latex = tables(tmp_path, cells)
    assert markdown.splitlines()[:8] == [
        "| Rule | Protection | Test accuracy, % | ε | CPU time | Traffic |",
        "| --- | --- | ---: | ---: | ---: | ---: |",
        "| fbs | none | 80.5 ± 6.4 | – | 0.50 s (1×) | 500.0 kB (1×) |",
        "| fbs | CKKS | 80.5 ± 6.4 | – | 250.0 s (500×) | 600.0 MB (1,200×) |",
        "| fbs | DP-SGD (a) | 80.5 ± 6.4 | 3 (row) | 1.00 s (2.0×) | 500.0 kB (1.0×) |",
        "| krum | none | 80.5 ± 6.4 | – | 0.25 s (1×) | 500.0 kB (1×) |",
        "| krum | CKKS | 80.5 ± 6.4 | – | 25.0 s (100×) | 50.0 MB (100×) |",
        "| median | CKKS | 80.5 ± 6.4 | – | 9.00 s | 50.0 MB |",
    ]
    assert "δ = 1e-05, for one row" in markdown and "has not been run without protection" in markdown
    assert r"krum & CKKS & 80.5 $\pm$ 6.4 & {--} & 25.0 s (100$\times$)" in latex
    assert markdown.endswith("(a) With training.learning\\_rate = 0.8.\n")


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    names = (HOSTILE, "*two\nlines", "".join(map(chr, range(32, 0x180))))
    cells = [
        {"data.name": name, "dp.noise_at": "keyholder"} | cell("fbs", "none", seed, 0.9, epsilon=3)
        for name in names
        for seed in (0, 1)
    ]
    return folder, *tables(folder, cells)


def test_users_text_stays_text_in_markdown(hostile):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(hostile[1])
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert {HOSTILE, r"*two\nlines"} <= {child.content for child in inline}
    assert [token.type for token in tokens].count("tr_open") == 4


def test_users_text_stays_text_in_latex(hostile):
    assert latex_text(r"_ % & \input{x} | <b> ü 医 a--b") == (
        r"\_ \% \& \textbackslash{}input\{x\} \textbar{} \textless{}b\textgreater{} \"{u} {[U+533B]} a-{}-b"
    )
    assert hostile[2].isascii() and r"\input" not in hostile[2] and f"{latex_text(HOSTILE)} & " in hostile[2]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no pdflatex on PATH")
def test_the_table_compiles(hostile):
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (hostile[0] / "paper.tex").write_text(paper)
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=hostile[0], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert "Missing character" not in (hostile[0] / "paper.log").read_text(errors="replace")
