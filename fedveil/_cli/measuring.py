"""Commands that measure: sweeps and benchmarks."""

import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fedveil._cli.app import AsJson, Out, Settings, app

_BENCH_FORMAT = 3

bench = typer.Typer(help="Measure what fedveil costs on this machine.", no_args_is_help=True)
app.add_typer(bench, name="bench")


@app.command()
def sweep(
    source: Annotated[str, typer.Argument(metavar="SWEEP.toml|PRESET")],
    out: Out,
    settings: Settings = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Cells at a time; by default one for each core.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the cells on this Dask cluster.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder of local copies to use instead of downloads.")
    ] = None,
    metric: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="For table.md and table.tex: accuracy, balanced_accuracy, macro_f1 or auc."
        ),
    ] = "accuracy",
) -> None:
    """Run a grid of configs, and write results.csv. Run it again to resume."""
    from fedveil._cli.sweep import run_sweep
    from fedveil_core.config import parse_settings

    run_sweep(
        source, out, parse_settings(settings or []), jobs, scheduler=scheduler, data=data, metric=metric
    )


@bench.command()
def overhead(as_json: AsJson = False) -> None:
    """Time an encrypted round beside plaintext, and beside TenSEAL's bare average."""
    from fedveil._run.runner import experiment
    from fedveil_bench.speed.overhead import measure

    _run_benchmark("overhead", partial(measure, experiment), as_json=as_json)


@bench.command()
def keyholders(as_json: AsJson = False) -> None:
    """Time a round with more key holders, and with encryption.verify."""
    from fedveil._run.configs import PRESETS
    from fedveil._run.runner import experiment
    from fedveil_bench.speed.keyholders import measure
    from fedveil_core.config import read_toml

    work = partial(measure, experiment, read_toml(PRESETS / "cnn.toml"))
    _run_benchmark("keyholders", work, as_json=as_json)


@bench.command()
def large_model(
    parameters: Annotated[int, typer.Option(min=1000)] = 100_000_000,
    clients: Annotated[int, typer.Option(min=3)] = 4,
    as_json: AsJson = False,
) -> None:
    """Measure each party's memory in one round over gRPC."""
    from fedveil._run.runner import experiment
    from fedveil_bench.speed.large_model import measure

    _run_benchmark("large-model", partial(measure, experiment, parameters, clients), as_json=as_json)


@bench.command()
def tasks(
    out: Out,
    seed: Annotated[list[int] | None, typer.Option(min=0, help="By default 1, 2 and 3.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Just this task.")] = None,
    plaintext: Annotated[bool, typer.Option("--plaintext", help="Do not encrypt fbs.")] = False,
    as_json: AsJson = False,
) -> None:
    """Attack tasks other than classification. Run it again to resume."""
    from fedveil._run.simulate import simulate
    from fedveil_bench.tasks.recovery import measure

    work = partial(measure, simulate, out, seed or (1, 2, 3), only, plaintext=plaintext)
    _run_benchmark("tasks", work, as_json=as_json)


def _run_benchmark(name: str, measure: Callable[[], dict[str, Any]], *, as_json: bool) -> None:
    from pydantic_core import to_json
    from threadpoolctl import threadpool_limits

    from fedveil_core.config import flatten
    from fedveil_core.parallel.local import usable_cores

    with threadpool_limits(1):
        result = {"name": name, **measure()}
    result |= {"machine": f"{platform.machine()}, {usable_cores()} cores", "format": _BENCH_FORMAT}
    if as_json:
        # A diverged run gives NaN, which is not JSON.
        print(to_json(result, inf_nan_mode="null").decode())
    else:
        for key, value in flatten(result).items():
            print(f"{key:<60} {value:.4g}" if isinstance(value, float) else f"{key:<60} {value}")
