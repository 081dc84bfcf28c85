"""The Python interface. The command line calls these same functions."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from convnetlab import auto, inference, progress
from convnetlab.attacks.campaign import Attack, attack
from convnetlab.attacks.fooling import Fooling, fool
from convnetlab.classifier import Classifier
from convnetlab.data.decode import read_image
from convnetlab.data.imageset import ImageSet, Splits
from convnetlab.data.loading import load_data
from convnetlab.data.sources import Columns, Source
from convnetlab.device import Hardware
from convnetlab.ensembles import combine
from convnetlab.errors import ConvnetlabError, DivergedError, InputError
from convnetlab.files import StrPath, as_path, is_path, write_files
from convnetlab.fitting import fit_run
from convnetlab.inference import Prediction
from convnetlab.inspection import inspect
from convnetlab.metrics import Metrics
from convnetlab.nets import NETS
from convnetlab.nets.custom import UsersModel
from convnetlab.pretrained import is_pretrained_name, load_pretrained
from convnetlab.progress import quiet
from convnetlab.recipe import Recipe, Table, merge, read_recipe
from convnetlab.run import (
    INSPECTION,
    REPORT,
    Results,
    Run,
    check_destination,
    open_results,
    open_run,
    tensor_bytes,
)
from convnetlab.saliency.checks import MapCheck, check_maps
from convnetlab.saliency.class_images import class_image
from convnetlab.saliency.maps import explain
from convnetlab.studies.plan import Plan, read_plan
from convnetlab.studies.results import SUMMARY, Study, open_study
from convnetlab.studies.running import check_study_folder, run_study

__all__ = [
    "Attack",
    "Classifier",
    "ConvnetlabError",
    "DivergedError",
    "Fooling",
    "ImageSet",
    "InputError",
    "MapCheck",
    "Recipe",
    "Run",
    "Splits",
    "Study",
    "attack",
    "check_maps",
    "class_image",
    "ensemble",
    "evaluate",
    "explain",
    "fit",
    "fool",
    "load",
    "load_data",
    "open_run",
    "predict",
    "quiet",
    "read_image",
    "report",
    "study",
]

Model = Classifier | Run | StrPath
RecipeSource = Recipe | Mapping[str, Any] | StrPath | None


def fit(
    data: Source | Splits,
    recipe: RecipeSource = None,
    *,
    model: str | UsersModel | None = None,
    seed: int = 0,
    device: str = "auto",
    out: StrPath | None = None,
    overwrite: bool = False,
    report: bool = True,
    **settings: Any,
) -> Run:
    """Train a classifier and score it once on the test set. With `out`, store the run there.

    `model` is a net's name, `timm/NAME` or your own module; by default it is chosen from the data.
    `settings`, such as `epochs=5`, are laid over the recipe.
    """
    given, module = gather_settings(recipe, model, settings)
    auto.check_settings(given)
    hardware = Hardware.choose(device)
    if out is not None:
        check_destination(as_path(out), overwrite=overwrite)
    run = fit_run(given, load_data(data), seed, hardware, module)
    if out is not None:
        store(run, out, overwrite=overwrite, with_report=report, device=device)
    return run


def load(run: StrPath, *, model: UsersModel | None = None, device: str = "cpu") -> Classifier:
    """The model of a stored run, or a published classifier such as `timm/resnet18.a1_in1k`.

    `model` is your own module, if the run was made with one.
    """
    where = Hardware.choose(device).device
    if is_pretrained_name(run):
        return load_pretrained(str(run)).to(where)
    return open_run(run, model).model.to(where)


def predict(model: Model, images: Any, *, device: str = "auto") -> list[Prediction]:
    """A label and its confidence for each image: in a file, a folder, a list of these or an array.

    A model that is already loaded stays on its own device.
    """
    classifier = _resolve(model, device)
    if is_path(images):
        images = [images]
    elif isinstance(images, ImageSet):
        images = images.images
    if isinstance(images, Iterable) and not hasattr(images, "shape"):
        images = list(images)
        if all(map(is_path, images)):
            return inference.predict_files(classifier, images)
    return inference.predict_array(classifier, images)


def evaluate(
    model: Model, data: Source | Splits, *, columns: Columns = None, device: str = "auto"
) -> Metrics:
    """Scores on the data's test split or, if it has none, on its images that are new to the run."""
    return inference.evaluate_on(_resolve(model, device), data, columns)


def ensemble(
    runs: Iterable[Run | StrPath],
    *,
    select: bool = False,
    out: StrPath | None = None,
    overwrite: bool = False,
    report: bool = True,
) -> Run:
    """A run that averages the probabilities of `runs`, or with `select` of the best subset."""
    if out is not None:
        check_destination(as_path(out), overwrite=overwrite)
    run = combine([run if isinstance(run, Run) else open_run(run) for run in runs], select=select)
    if out is not None:
        store(run, out, overwrite=overwrite, with_report=report)
    return run


def study(
    plan: StrPath | Mapping[str, Any] | Plan,
    data: Source | Splits,
    *,
    seeds: int | None = None,
    model: str | UsersModel | None = None,
    device: str = "auto",
    out: StrPath | None = None,
    executor: Executor | None = None,
    report: bool = True,
    **settings: Any,
) -> Study:
    """Compare the variants of a plan over seeds. With `out`, finished runs are kept and reused.

    `plan` is a built-in study's name, a TOML file or the same as a dict. `model` and `settings`
    change its base recipe. The runs go to `executor`, or else take their turns in this process.
    """
    changes, module = gather_settings(None, model, settings)
    plan, hardware = read_plan(plan, changes, seeds), Hardware.choose(device)
    folder = None if out is None else as_path(out)
    if folder:
        check_study_folder(folder)
    result = run_study(plan, load_data(data), hardware, module, folder, executor)
    if folder and report:
        _write_page(result, folder / REPORT)
    return result


def report(
    source: Run | Study | StrPath,
    *,
    full: bool = False,
    device: str = "auto",
    out: StrPath | None = None,
) -> Path:
    """Write the HTML page of a run or a study, from what it stores, and return the page's path.

    With `full`, a run's whole sample of test images meets the strongest attack.
    """
    subject: Results | Study
    if isinstance(source, Run | Study):
        subject, folder = source, source.path
    else:
        folder = as_path(source)
        subject = open_study(folder) if (folder / SUMMARY).exists() else open_results(folder)
    page = as_path(out) if out else folder / REPORT if folder else None
    if page is None or page.suffix.lower() not in {".html", ".htm"}:
        raise InputError("Say which .html file the page goes to, as in out='page.html'.")
    if isinstance(subject, Results):
        subject = _inspected(subject, folder, device, full=full)
    return _write_page(subject, page)


def _inspected(results: Results, folder: Path | None, device: str, *, full: bool) -> Results:
    if results.inspection and (results.inspection.full or not full):
        return results
    if not isinstance(results, Run) and results.record.needs_users_module() and not full:
        return results
    run = results if isinstance(results, Run) else open_run(folder or "")
    try:
        run.inspection = inspect(run, Hardware.choose(device), full=full)
    except InputError as error:
        if full:
            raise
        progress.warn(f"The report goes without saliency and attacks. {error}")
        return run
    if folder:
        write_files({folder / INSPECTION: tensor_bytes(vars(run.inspection))})
    return run


def gather_settings(
    recipe: RecipeSource, model: str | UsersModel | None, settings: Mapping[str, Any]
) -> tuple[Table, UsersModel | None]:
    """The settings that the user gave, in whatever way, and their own module if they have one."""
    module = model if callable(model) else None
    changes = dict(settings) | ({"model": "custom" if module else model} if model else {})
    base: Mapping[str, Any]
    if isinstance(recipe, Recipe) and model != "auto":
        return recipe.change(**changes).settings(), module
    if isinstance(recipe, Recipe | Mapping):
        base = recipe.distinctive_settings() if isinstance(recipe, Recipe) else recipe
    elif recipe in NETS:
        base = {"model": recipe}  # so that its usual settings are still suited to the data
    else:
        base = read_recipe(recipe) if recipe else {}
    return merge(base, changes), module


def store(
    run: Run, folder: StrPath, *, overwrite: bool, with_report: bool, device: str = "auto"
) -> None:
    run.save(folder, overwrite=overwrite)
    if with_report:
        report(run, device=device)


def _write_page(subject: Results | Study, path: Path) -> Path:
    from convnetlab.reports import page  # Matplotlib is slow to import

    write_files({path: page(subject)})
    return path


def _resolve(model: Model, device: str) -> Classifier:
    if isinstance(model, Classifier | Run):
        return model.model if isinstance(model, Run) else model
    if not is_path(model):
        kind = type(model).__name__
        raise InputError(f"Give a Run, a Classifier or a run's folder, not a {kind}.")
    return load(model, device=device)
