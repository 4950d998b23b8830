"""examples/rare_class.py: an imbalanced table by site."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples/rare_class.py"


# On seed 101, the flippers' updates at first lower the validation loss a little, by chance.
@pytest.mark.parametrize("seed", ["0", "101"])
def test_fbs_keeps_the_clinic_and_shuts_out_the_label_flippers(monkeypatch, capsys, seed):
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), "--seeds", seed])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    fedavg, fbs = (
        {name: float(value) for name, value in re.findall(r"[:,] ([^:,]+) ([\d.]+)", line)} for line in lines
    )
    # Ten sites have equally many rows, and two of them attack.
    assert (fedavg["clinic's weight"], fedavg["attackers' weight"]) == (10, 20)
    assert fbs["clinic's weight"] > 12 and fbs["attackers' weight"] < 1
    assert fbs["recall"] > 50 and fbs["AUC"] > fedavg["AUC"]
