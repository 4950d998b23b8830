import logging
import sys

import pytest

from fedveil._cli import main


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--set", "\x1b[2J=1"],
        ["run", "--set", "rounds=\x9b\x1b[2J"],
        [
            "run",
            "--set",
            "data.name=table",
            "--set",
            "data.label=y",
            "--set",
            "data.path=\x1b[2J" + "/x" * 9999,
        ],
        ["run", "\x1b[2J.toml"],
        ["sweep", "sweep.toml", "--out", "out", "--set", 'transport=["\\u001b[2J"]'],
    ],
)
def test_control_characters_reach_the_terminal_spelt_out(tmp_path, monkeypatch, capsys, caplog, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep.toml").write_text("[base]\n")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(logging, "_logRecordFactory", logging.LogRecord)
    monkeypatch.setattr(sys, "argv", ["fedveil", *arguments])
    with pytest.raises(SystemExit, match="2"):
        main()
    error = capsys.readouterr().err
    assert "1b[2J" in error and error.replace("\n", "").isprintable() and len(error) < 2500
    logging.getLogger("fedveil.data").warning("column %s", "\x1b[2J")
    assert caplog.messages[-1] == "column \\x1b[2J"
