"""The Python interface. The command line calls these same functions."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from PIL.Image import Image

from convnetlab import inference
from convnetlab.attacks.campaign import Attack, attack
from convnetlab.attacks.fooling import Fooling, fool
from convnetlab.audit import Audit, audit
from convnetlab.classifier import Classifier
from convnetlab.conditions import Conditions
from convnetlab.data.decode import read_image
from convnetlab.data.imageset import ImageSet, Splits
from convnetlab.data.loading import load_data, load_unchecked
from convnetlab.data.sources import Columns, Source
from convnetlab.destination import REPORT, check_destination
from convnetlab.device import Hardware
from convnetlab.ensembles import combine
from convnetlab.errors import ConvnetlabError, DivergedError, InputError
from convnetlab.exporting import Export, check_export, export_onnx
from convnetlab.files import StrPath, as_path, is_path
from convnetlab.inference import Prediction
from convnetlab.metrics import Metrics
from convnetlab.nets import NETS
from convnetlab.nets.custom import UsersModel
from convnetlab.pretrained import is_pretrained_name, load_pretrained
from convnetlab.progress import quiet
from convnetlab.provenance import without_known, without_leaks
from convnetlab.recipe import Recipe, Table, merge, read_recipe
from convnetlab.run import Results, Run, open_results, open_run
from convnetlab.saliency.checks import MapCheck, check_maps
from convnetlab.saliency.class_images import class_image
from convnetlab.saliency.maps import explain
from convnetlab.storing import add_report, fit_in_time, inspected, write_page
from convnetlab.studies.plan import Plan, read_plan
from convnetlab.studies.results import SUMMARY, Study, open_study
from convnetlab.studies.running import check_study_folder, run_study
from convnetlab.studies.workers import on_cluster

__all__ = [
    "Attack",
    "Audit",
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
    "check",
    "check_maps",
    "class_image",
    "ensemble",
    "evaluate",
    "explain",
    "export",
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
Start = StrPath | Run | UsersModel | None
RecipeSource = Recipe | Mapping[str, Any] | StrPath | None


def fit(
    data: Source | Splits,
    recipe: RecipeSource = None,
    *,
    model: Start = None,
    seed: int = 0,
    device: str = "auto",
    out: StrPath | None = None,
    overwrite: bool = False,
    report: bool = True,
    budget: float | None = None,
    **settings: Any,
) -> Run:
    """Train a classifier and score it once on the test set. With `out`, store the run there.

    `model` is a net's name, `timm/NAME`, an earlier run or your own module; by default the best of
    several is chosen. `settings`, such as `epochs=5`, are laid over the recipe. `budget` is the
    most seconds to take.
    """
    given, module = gather_settings(recipe, model, settings)
    return fit_in_time(
        given,
        lambda: load_data(data),
        Conditions(seed, Hardware.choose(device), module),
        out=None if out is None else as_path(out),
        overwrite=overwrite,
        with_report=report,
        budget=budget,
    )


def check(data: Source | Splits, *, seed: int = 0, device: str = "auto", **reading: Any) -> Audit:
    """What is wrong with the data. `reading` takes the options of `load_data`."""
    conditions = Conditions(seed, Hardware.choose(device))
    if isinstance(data, Splits):
        return audit(load_data(data, **reading), None, conditions)
    return audit(*load_unchecked(data, **reading), conditions)


def load(run: StrPath, *, model: UsersModel | None = None, device: str = "cpu") -> Classifier:
    """The model of a stored run, or a published classifier such as `timm/resnet18.a1_in1k`.

    `model` is your own module, if the run was made with one.
    """
    where = Hardware.choose(device).device
    if is_pretrained_name(run):
        return load_pretrained(str(run)).to(where)
    return open_run(run, model).model.to(where)


def predict(model: Model, images: Any, *, device: str = "auto") -> list[Prediction]:
    """Give each image a label and a confidence.

    `images` is a file, a folder, a Pillow image, a list of any one of these, or an array.
    A model that is already loaded stays on its own device.
    """
    classifier = _resolve(model, device)
    if is_path(images) or isinstance(images, Image):
        images = [images]
    elif isinstance(images, ImageSet):
        images = images.images
    if isinstance(images, Iterable) and not hasattr(images, "shape"):
        images = list(images)
        if all(map(is_path, images)):
            return inference.predict_files(classifier, images)
        if all(isinstance(image, Image) for image in images):
            return inference.predict_pictures(classifier, images)
    return inference.predict_array(classifier, images)


def evaluate(
    model: Model,
    data: Source | Splits,
    *,
    columns: Columns = None,
    group_by: str | None = None,
    device: str = "auto",
) -> Metrics:
    """Scores on the data's test split or, if it has none, on its images that are new to the run."""
    return inference.evaluate_on(_resolve(model, device), data, columns, group_by)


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
        run.save(out, overwrite=overwrite)
        if report:
            add_report(run, Hardware.choose())
    return run


def study(
    plan: StrPath | Mapping[str, Any] | Plan,
    data: Source | Splits,
    *,
    seeds: int | None = None,
    model: Start = None,
    device: str = "auto",
    out: StrPath | None = None,
    executor: Executor | None = None,
    cluster: str | None = None,
    report: bool = True,
    **settings: Any,
) -> Study:
    """Compare the variants of a plan over seeds. With `out`, finished runs are kept and reused.

    `plan` is a built-in study's name, a TOML file or the same as a dict. `model` and `settings`
    change its base recipe. The runs go to `executor` or to the Dask scheduler at `cluster`, or
    else take their turns in this process.
    """
    changes, module = gather_settings(None, model, settings)
    plan, conditions = (
        read_plan(plan, changes, seeds),
        Conditions(0, Hardware.choose(device), module),
    )
    folder = None if out is None else as_path(out)
    if folder:
        check_study_folder(folder)
    if executor and cluster:
        raise InputError("Give an executor or a cluster, not both.")
    with on_cluster(cluster, device) if cluster else nullcontext(executor) as workers:
        splits = without_known(without_leaks(load_data(data)), plan.variants.values())
        result = run_study(plan, splits, conditions, folder, workers)
    if folder and report:
        write_page(result, folder / REPORT)
    return result


def export(model: Model, out: StrPath, *, overwrite: bool = False) -> Export:
    """Write an ONNX file, from pixels in [0, 1] to logits, if onnxruntime agrees with it."""
    path = as_path(out)
    check_export(path, overwrite=overwrite)
    run = open_run(model) if is_path(model) and not is_pretrained_name(model) else model
    return export_onnx(
        _resolve(run, "cpu"), path, run.evidence.samples if isinstance(run, Run) else None
    )


def report(
    source: Run | Study | Audit | StrPath,
    *,
    full: bool = False,
    device: str = "auto",
    out: StrPath | None = None,
) -> Path:
    """Write the HTML page of a run, a study or a check, and return its path.

    With `full`, a run's whole sample of test images meets the strongest attack.
    """
    subject: Results | Study | Audit
    if isinstance(source, Audit):
        subject, folder = source, None
    elif isinstance(source, Run | Study):
        subject, folder = source, None if out else source.path
        if out is None:
            source.check_stored()
    else:
        folder = as_path(source)
        subject = open_study(folder) if (folder / SUMMARY).exists() else open_results(folder)
    page = as_path(out) if out else folder / REPORT if folder else None
    if page is None or page.suffix.lower() not in {".html", ".htm"}:
        raise InputError("Say which .html file the page goes to, as in out='page.html'.")
    if isinstance(subject, Results):
        subject = inspected(subject, folder, Hardware.choose(device), full=full)
    return write_page(subject, page)


def gather_settings(
    recipe: RecipeSource, model: Start, settings: Mapping[str, Any]
) -> tuple[Table, UsersModel | None]:
    """The settings that the user gave, in whatever way, and their own module if they have one."""
    if isinstance(model, Run) and model.path is None:
        raise InputError("To start from a run, save it first: run.save(folder).")
    if isinstance(model, Run):
        model.check_stored()
    module = model if callable(model) else None
    model = str(model.path) if isinstance(model, Run) else str(model) if model else None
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


def _resolve(model: Model, device: str) -> Classifier:
    if isinstance(model, Classifier | Run):
        return model.model if isinstance(model, Run) else model
    if not is_path(model):
        kind = type(model).__name__
        raise InputError(f"Give a Run, a Classifier or a run's folder, not a {kind}.")
    return load(model, device=device)
