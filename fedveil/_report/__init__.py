"""report.html: one file that works offline, made from a folder's files alone."""

from pathlib import Path

from fedveil_core.errors import InputError
from fedveil_core.storage.folders import CONFIG


def write_report(folder: Path) -> Path:
    """Write `folder`/report.html for the run, sweep or audit that it holds, and return its path."""
    if not folder.is_dir():
        raise InputError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    # Each kind loads on use: a run's report should not wait for the libraries behind a sweep's.
    if (folder / "audit.json").exists():
        from fedveil._report.audit import write_audit_report

        return write_audit_report(folder)
    if (folder / CONFIG).exists():
        from fedveil._report.run import write_run_report

        return write_run_report(folder)
    if (folder / "cells.jsonl").exists():
        from fedveil._report.sweep import write_sweep_report

        return write_sweep_report(folder)
    raise InputError(
        f"{folder} holds no run, sweep or audit: it has none of {CONFIG}, cells.jsonl and audit.json."
    )
