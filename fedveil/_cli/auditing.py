"""The command that measures what each party could learn."""

from pathlib import Path
from typing import Annotated

import typer

from fedveil._cli.app import Out, Settings, app

_DEFAULT = "Without one, 30 rounds of fedavg on digits, with half of the clients in each."
AuditedConfig = Annotated[str | None, typer.Argument(metavar="[CONFIG.toml|PRESET]", help=_DEFAULT)]


@app.command()
def audit(out: Out, config: AuditedConfig = None, settings: Settings = None) -> None:
    """Measure what each party could learn, with and without encryption and DP-SGD."""
    from fedveil._run.configs import PRESETS
    from fedveil_bench.audit.settings import audit_config
    from fedveil_core.config import parse_settings, read_toml
    from fedveil_core.config.loading import find_toml, with_absolute_paths

    path = None if config is None else find_toml(config, PRESETS)
    # Not validated as it stands: dp.epsilon without a dp.mechanism is in order here.
    file = None if path is None else with_absolute_paths(read_toml(path), path.parent)
    resolved = audit_config(file, with_absolute_paths(parse_settings(settings or []), Path()))

    from fedveil._cli.sweep_checks import CellCheck
    from fedveil._report.audit import read_audit, write_audit_report
    from fedveil._report.page import Table, Text
    from fedveil._run.display import console, print_blocks, progress_bar, tell
    from fedveil._run.runner import experiment
    from fedveil_bench.audit.runner import Audit

    prepared = Audit(resolved, experiment, CellCheck())
    tell(
        f"{resolved.data.name}, {resolved.clients} clients, {resolved.rounds} rounds, "
        f"{resolved.aggregation.rule}, under each protection -> {out}"
    )
    steps = len(prepared.steps)
    with progress_bar("audit", steps) as advance:
        prepared.run(out, lambda done, line: advance(done, f"{done:>2}/{steps}  {line}"))
    report, (subtitle, sections) = write_audit_report(out), read_audit(out)
    overview, screen = sections.pop("Overview"), console(stderr=False)
    tables = [block for blocks in sections.values() for block in blocks if isinstance(block, Table)]
    print_blocks([Text(subtitle), *tables], screen)
    screen.line()
    print_blocks(overview, screen)
    tell(f"Report: {report}", screen)
