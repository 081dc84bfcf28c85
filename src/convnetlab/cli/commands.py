"""The commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import convnetlab
from convnetlab.cli import options as o
from convnetlab.cli import output, probing
from convnetlab.errors import InputError
from convnetlab.files import as_path, check_writable, unused_path

if TYPE_CHECKING:
    from convnetlab.data.imageset import Splits
    from convnetlab.run import Run

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"convnetlab {convnetlab.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A good image classifier from one command, with the evidence to trust it."""


@app.command(epilog="Example: convnetlab fit photos/ --out runs/photos")
def fit(
    data: o.Data,
    out: Annotated[
        Path | None,
        Option(
            metavar="RUN", parser=as_path, help="The run's folder. By default a new one in runs/."
        ),
    ] = None,
    model: o.Model = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME_OR_FILE", help="A built-in recipe or a TOML file.")
    ] = None,
    changes: o.Changes = None,
    epochs: o.Epochs = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
    no_report: o.NoReport = False,
    as_json: o.Json = False,
    image_size: o.ImageSize = None,
    resize: o.Resize = "stretch",
    split_seed: o.SplitSeed = 0,
    columns: o.Columns = None,
) -> None:
    """Train a classifier, and save it with a report."""
    from convnetlab import api, auto, progress
    from convnetlab.device import Hardware
    from convnetlab.run import check_destination

    given, _ = api.gather_settings(recipe, model, o.settings(changes, epochs))
    auto.check_settings(given)
    Hardware.choose(device)
    if out:
        check_destination(out, overwrite=overwrite)
    else:
        check_writable(Path("runs"))
    splits = _load(data, image_size, resize, split_seed, columns)
    run = api.fit(splits, given, seed=seed, device=device)
    if out:
        try:
            check_destination(out, overwrite=overwrite)
        except InputError:
            progress.warn(f"{out} was taken in the meantime, so the run goes beside it.")
            out = unused_path(out)
    folder = out or unused_path(Path("runs", splits.name))
    api.store(
        run, folder, overwrite=overwrite and bool(out), with_report=not no_report, device=device
    )
    _show_run(run, folder, no_report=no_report, as_json=as_json)


@app.command(epilog="Example: convnetlab predict runs/photos new/ --out labels.csv")
def predict(
    run: o.RunFolder,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...", help="What to label.")],
    out: Annotated[
        Path | None, Option(metavar="FILE.csv", parser=as_path, help="Write a table.")
    ] = None,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Label images."""
    if out:
        output.check_predictions_file(out)
    predictions = convnetlab.predict(run, images, device=device)
    text = output.predictions_text(predictions)
    if out:
        output.write_predictions(out, predictions)
        text = f"Wrote {len(predictions):,} predictions to {out}"
    output.show(predictions, text, as_json=as_json)


@app.command(epilog="Example: convnetlab evaluate runs/photos more-photos/")
def evaluate(
    run: o.RunFolder,
    data: o.Data,
    device: o.Device = "auto",
    as_json: o.Json = False,
    columns: o.Columns = None,
) -> None:
    """Score a run on the data's test split or, if it has none, on the images new to the run."""
    metrics = convnetlab.evaluate(run, data, columns=o.pairs(columns, "--column"), device=device)
    output.show(metrics, output.scores_text(metrics), as_json=as_json)


@app.command(epilog="Example: convnetlab study regularisers photos/ --seeds 5")
def study(
    plan: Annotated[
        str | None, Argument(metavar="NAME_OR_FILE", help="A built-in study or a TOML file.")
    ] = None,
    data: Annotated[str | None, Argument(metavar="DATA", help="As for fit.")] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            parser=as_path,
            help="Finished runs here are reused. By default studies/NAME-DATA.",
        ),
    ] = None,
    seeds: Annotated[int | None, Option(metavar="N", help="Runs of each variant.")] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="Another net for the base.")] = None,
    changes: o.Changes = None,
    epochs: o.Epochs = None,
    device: o.Device = "auto",
    listing: Annotated[bool, Option("--list", help="List the built-in studies.")] = False,
    no_report: o.NoReport = False,
    as_json: o.Json = False,
    image_size: o.ImageSize = None,
    resize: o.Resize = "stretch",
    split_seed: o.SplitSeed = 0,
    columns: o.Columns = None,
) -> None:
    """Find out whether a change helps: compare variants of a recipe over seeds."""
    from convnetlab import api
    from convnetlab.studies.plan import built_in_studies, read_plan

    if listing:
        questions = built_in_studies()
        lines = (f"{name:14}{question}" for name, question in questions.items())
        output.show(questions, "\n".join(lines), as_json=as_json)
        return
    if plan is None or data is None:
        raise InputError("Give a study and its data, as in: convnetlab study regularisers digits")
    checked = read_plan(
        plan, api.gather_settings(None, model, o.settings(changes, epochs))[0], seeds
    )
    splits = _load(data, image_size, resize, split_seed, columns)
    folder = out or Path("studies", f"{checked.name}-{splits.name}")
    result = api.study(checked, splits, device=device, out=folder, report=not no_report)
    document = result.summary.model_dump(mode="json") | {"variants": result.table()}
    text = f"{result}\n{_saved(folder, no_report=no_report)}"
    output.show(document | {"path": str(folder)}, text, as_json=as_json)


@app.command(epilog="Example: convnetlab ensemble runs/a runs/b runs/c --out runs/all")
def ensemble(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Runs on the same data.")],
    out: Annotated[Path, Option(metavar="RUN", parser=as_path, help="The new run's folder.")],
    select: Annotated[
        bool, Option("--select", help="Keep only the members that help on the validation images.")
    ] = False,
    overwrite: o.Overwrite = False,
    no_report: o.NoReport = False,
    as_json: o.Json = False,
) -> None:
    """Make one run that averages the probabilities of several."""
    run = convnetlab.ensemble(
        runs, select=select, out=out, overwrite=overwrite, report=not no_report
    )
    _show_run(run, out, no_report=no_report, as_json=as_json)


app.command(epilog="Example: convnetlab explain runs/photos a.jpg --method gradcam")(
    probing.explain
)
app.command(epilog="Example: convnetlab attack runs/photos photos/ --eps 2/255")(probing.attack)
app.command(epilog="Example: convnetlab fool runs/photos --target cat --out cat.png")(probing.fool)


@app.command(epilog="Example: convnetlab report runs/photos --open")
def report(
    folder: Annotated[Path, Argument(metavar="RUN_OR_STUDY", help="Its folder.")],
    full: Annotated[bool, Option("--full", help="Attack more images, and harder. Slow.")] = False,
    open_it: Annotated[bool, Option("--open", help="Show the page in a browser.")] = False,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Write the page of a run or a study again, from what its folder holds."""
    page = convnetlab.report(folder, full=full, device=device)
    output.show({"path": str(page)}, str(page), as_json=as_json)
    if open_it:
        import webbrowser

        webbrowser.open(page.resolve().as_uri())


def _load(
    data: str, image_size: int | None, resize: Any, split_seed: int, columns: list[str] | None
) -> "Splits":
    named = o.pairs(columns, "--column")
    return convnetlab.load_data(
        data, image_size=image_size, resize=resize, split_seed=split_seed, columns=named
    )


def _show_run(run: "Run", folder: Path, *, no_report: bool, as_json: bool) -> None:
    about = {"counts": run.record.data.counts, "model": run.model_name, "path": str(folder)}
    text = f"{output.scores_text(run.metrics)}\n{_saved(folder, no_report=no_report)}"
    output.show(run.metrics | about, text, as_json=as_json)


def _saved(folder: Path, *, no_report: bool) -> str:
    return f"Saved in {folder}" + ("" if no_report else f"; the report is {folder / 'report.html'}")
