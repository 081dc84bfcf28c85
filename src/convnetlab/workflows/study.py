"""`study`: whether a change helps, from paired runs over seeds."""

from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import nullcontext
from typing import Any

from convnetlab.data.image_set import Splits
from convnetlab.data.loading import ReadOptions, load_for_training
from convnetlab.data.readers.sources import DataSource
from convnetlab.reports import write_page
from convnetlab.runs.folder import REPORT
from convnetlab.runs.provenance import without_leaks, without_seen_by_sources
from convnetlab.selection.request import ModelChoice, Request
from convnetlab.studies.plan import Plan, read_plan
from convnetlab.studies.results import Study
from convnetlab.studies.running import check_study_folder, run_study
from convnetlab.studies.workers import on_cluster
from convnetlab.training.context import RunContext
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import StrPath, as_path
from convnetlab.utils.progress import ProgressCallback
from convnetlab.utils.terminal import show_bars


def study(
    plan: StrPath | Mapping[str, Any] | Plan,
    data: DataSource | Splits,
    *,
    seeds: int | None = None,
    max_seeds: int | None = None,
    within: float | None = None,
    seed: int | None = None,
    model: ModelChoice = None,
    device: str = "auto",
    out: StrPath | None = None,
    executor: Executor | None = None,
    cluster: str | None = None,
    processes: bool = False,
    report: bool = True,
    progress: ProgressCallback = show_bars,
    **options: Any,
) -> Study:
    """Compare the variants of a plan over seeds. With `out`, finished runs are kept and reused.

    `plan` is a built-in study's name, a TOML file or the same as a dict. `options` are those of
    `load_data`, and settings which, like `model`, change its base recipe.

    Each variant gets more seeds until its verdict is settled or it has `max_seeds`, unless `seeds`
    fixes their number. A difference of up to `within` points counts as none. Another `seed` repeats
    the study with other seeds.

    The runs go to `executor` or to the Dask scheduler at `cluster`. With `processes`, they go to a
    process for each GPU or core. Otherwise they take their turns in this process.
    """
    reading, settings = ReadOptions.split_off(options)
    changes = Request.of(None, model, settings)
    plan = read_plan(
        plan, changes.settings, seeds=seeds, max_seeds=max_seeds, within=within, seed=seed
    )
    context = RunContext(0, Hardware.choose(device), progress=progress, module=changes.module)
    folder = None if out is None else as_path(out)
    if folder:
        check_study_folder(folder)
    if executor and cluster:
        raise InputError("Give an executor or a cluster, not both.")
    with on_cluster(cluster, device) if cluster else nullcontext(executor) as workers:
        splits = without_leaks(load_for_training(data, reading, progress))
        splits = without_seen_by_sources(splits, plan.recipes())
        result = run_study(plan, splits, context, folder, workers, processes=processes)
    if folder and report:
        write_page(result, folder / REPORT)
    return result
