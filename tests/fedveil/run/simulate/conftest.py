import pytest


@pytest.fixture(autouse=True)
def _own_folder_and_no_report(tmp_path, monkeypatch):
    """A report takes longer than these runs do. A test that wants one undoes this."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedveil._run.runner.write_report", lambda folder: None)
