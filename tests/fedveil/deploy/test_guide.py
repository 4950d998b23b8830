"""Follows docs/how-to/deploy.md, with its own commands, on loopback."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer

from fedveil_core.storage.files import read_records
from support.parties import LIMIT, free_address, until
from support.report_folders import Parsed
from support.sabotage import statuses

ROOT = Path(__file__).parents[3]
GUIDE = (ROOT / "docs/how-to/deploy.md").read_text()
PROGRAMS = {"python": [sys.executable], "fedveil": [sys.executable, "-m", "fedveil"]}


def blocks(language, page=GUIDE):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def run_side_by_side(block, folder):
    """Return what the block's last command printed."""
    with ExitStack() as stack:
        processes = []
        for program, *arguments in map(shlex.split, block.splitlines()):
            process = subprocess.Popen(
                [*PROGRAMS[program], *arguments],
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        # The others would wait a long time for a party that has failed.
        until(lambda: any(p.poll() for p in processes) or all(p.poll() == 0 for p in processes))
        for process in sorted(processes, key=lambda process: not process.returncode):
            printed, said = process.communicate(timeout=LIMIT)
            assert process.returncode == 0 and "Traceback" not in said, said
    return printed


def test_three_sites_train_a_model_that_predicts_new_rows(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    config, _ = blocks("toml")
    config, hosts = re.subn(r"\w+\.example:\d+", lambda _: free_address(), config)
    assert hosts == 2 and "rounds = 10" in config
    (tmp_path / "federation.toml").write_text(config.replace("rounds = 10", "rounds = 3"))

    for block in blocks("sh"):
        printed = run_side_by_side(block, tmp_path)

    run = tmp_path / "kits/server/run"
    assert statuses(run) == [["ok"] * 3] * 3
    page = Parsed(run / "report.html").text
    assert "Deployed run" in page and "By an estimate, encryption made this run take at least" in page
    assert not (run / "disclosures.jsonl").exists() and not (run / "report.live.js").exists()
    assert {entry["round"] for entry in read_records(tmp_path / "kits/keyholder/disclosures.jsonl")} == {
        1,
        2,
        3,
    }
    source, new = load_breast_cancer(), np.loadtxt(tmp_path / "new.csv", delimiter=",", skiprows=1)
    truth = source.target_names[
        source.target[[np.abs(source.data - row).sum(axis=1).argmin() for row in new]]
    ]
    assert np.mean(np.array(printed.splitlines()) == truth) > 0.8
    assert len((tmp_path / "changes.csv").read_text().splitlines()) == 1 + len(new)


def test_the_guide_shows_the_example_loop_as_it_is():
    _, shown = blocks("python", (ROOT / "docs/how-to/extend.md").read_text())
    assert (ROOT / "examples/own_loop.py").read_text().endswith(shown)
