"""examples/rare_class.py: an imbalanced table by site."""

import re
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/rare_class.py"


def test_fbs_keeps_the_clinic_and_shuts_out_the_label_flippers(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(EXAMPLE)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    fedavg, fbs = (
        {name: float(value) for name, value in re.findall(r"[:,] ([^:,]+) ([\d.]+)", line)} for line in lines
    )
    # Ten sites have equally many rows, and two of them attack.
    assert (fedavg["clinic's weight"], fedavg["attackers' weight"]) == (10, 20)
    assert fbs["clinic's weight"] > 12 and fbs["attackers' weight"] < 1
    assert fbs["recall"] > 50 and fbs["AUC"] > fedavg["AUC"]
