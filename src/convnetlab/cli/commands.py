"""The commands."""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import convnetlab
from convnetlab.cli import interpret, output, predictions_table
from convnetlab.cli import options as o
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import as_path, check_writable

if TYPE_CHECKING:
    from convnetlab.runs.run import Run

_SECONDS_TO_START_AND_END = 0.5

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
    effort: o.Effort = "normal",
    model: o.Model = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME_OR_FILE", help="A built-in recipe or a TOML file.")
    ] = None,
    changes: o.Changes = None,
    epochs: o.Epochs = None,
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="End by then, with the best model so far.")
    ] = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
    no_report: o.NoReport = False,
    as_json: o.Json = False,
    image_size: o.ImageSize = None,
    resize: o.Resize = "stretch",
    split_seed: o.SplitSeed = 0,
    columns: o.Columns = None,
    group_by: o.GroupBy = None,
) -> None:
    """Train a classifier, and save it with a report. An interrupted one goes on."""
    started = time.monotonic() - _SECONDS_TO_START_AND_END
    from convnetlab.selection.request import Request
    from convnetlab.training.torchrun import is_other_rank
    from convnetlab.utils.deadline import Deadline

    run = convnetlab.fit(
        data,
        Request.of(recipe, model, o.settings(changes, epochs)),
        effort=effort,
        seed=seed,
        device=device,
        out=out,
        runs_folder="runs",
        overwrite=overwrite,
        report=not no_report,
        budget=Deadline.after(budget, spent=time.monotonic() - started),
        **o.reading(image_size, resize, split_seed, columns, group_by),
    )
    if not is_other_rank():
        _show_run(run, no_report=no_report, as_json=as_json)


@app.command(epilog="Example: convnetlab check photos/")
def check(
    data: o.Data,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.html", parser=as_path, help="The page. By default in checks/."),
    ] = None,
    effort: o.Effort = "quick",
    seed: o.Seed = 0,
    device: o.Device = "auto",
    no_report: Annotated[bool, Option("--no-report", help="Do not write the page.")] = False,
    as_json: o.Json = False,
    image_size: o.ImageSize = None,
    resize: o.Resize = "stretch",
    split_seed: o.SplitSeed = 0,
    columns: o.Columns = None,
    group_by: o.GroupBy = None,
) -> None:
    """Find bad files, copies, leaks, odd pictures and likely wrong labels. It changes nothing."""
    if out and out.suffix.lower() not in {".html", ".htm"}:
        raise InputError(f"Give --out an .html file, not {out}.")
    if not no_report:
        check_writable(out.parent if out else Path("checks"))
    reading = o.reading(image_size, resize, split_seed, columns, group_by)
    found = convnetlab.check(data, effort=effort, seed=seed, device=device, **reading)
    document = found.summary()
    text = output.audit_text(str(found), document)
    page = out or Path("checks", f"{found.name}.html")
    if not out and page.resolve().is_relative_to(as_path(data).resolve()):
        text += "\nFor pictures, give --out a page outside the data's folder."
    elif not no_report:
        document["path"] = str(convnetlab.report(found, out=page))
        text += f"\nThe pictures are in {page}"
    output.show(document, text, as_json=as_json)


@app.command(epilog="Example: convnetlab predict runs/photos new/ --out labels.csv")
def predict(
    run: o.RunFolder,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...", help="What to label.")],
    out: Annotated[
        Path | None, Option(metavar="FILE.csv", parser=as_path, help="Write a table.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a table that was changed.")
    ] = False,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Label images."""
    if out:
        predictions_table.check_replaceable(out, overwrite=overwrite)
    predictions = convnetlab.predict(run, images, device=device)
    text = output.predictions_text(predictions)
    if out:
        out = predictions_table.write(out, predictions, overwrite=overwrite)
        text = f"Wrote {len(predictions):,} predictions to {out}"
    output.show(predictions, text, as_json=as_json)


@app.command(epilog="Example: convnetlab evaluate runs/photos more-photos/")
def evaluate(
    run: o.RunFolder,
    data: o.Data,
    device: o.Device = "auto",
    as_json: o.Json = False,
    columns: o.Columns = None,
    group_by: o.GroupBy = None,
) -> None:
    """Score a run on the data's test split or, if it has none, on the images new to the run."""
    metrics = convnetlab.evaluate(
        run, data, columns=o.pairs(columns, "--column"), group_by=group_by, device=device
    )
    output.show(metrics, output.scores_text(metrics), as_json=as_json)


@app.command(epilog="Example: convnetlab study regularisers photos/ --within 1")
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
    within: Annotated[
        float | None,
        Option(metavar="POINTS", help="So small a difference counts as none. By default 2."),
    ] = None,
    max_seeds: Annotated[
        int | None, Option(metavar="N", help="Give up on a verdict after so many runs.")
    ] = None,
    seeds: Annotated[
        int | None, Option(metavar="N", help="A fixed number of runs for each variant.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Another one repeats the study with other seeds.")
    ] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="Another net for the base.")] = None,
    changes: o.Changes = None,
    epochs: o.Epochs = None,
    device: o.Device = "auto",
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler, whose workers do the runs.")
    ] = None,
    listing: Annotated[bool, Option("--list", help="List the built-in studies.")] = False,
    no_report: o.NoReport = False,
    as_json: o.Json = False,
    image_size: o.ImageSize = None,
    resize: o.Resize = "stretch",
    split_seed: o.SplitSeed = 0,
    columns: o.Columns = None,
    group_by: o.GroupBy = None,
) -> None:
    """Find out whether a change helps: compare variants of a recipe over seeds."""
    from convnetlab.data.readers.sources import source_name
    from convnetlab.selection.request import Request
    from convnetlab.studies.plan import built_in_studies, read_plan

    if listing:
        questions = built_in_studies()
        lines = (f"{name:14}{question}" for name, question in questions.items())
        output.show(questions, "\n".join(lines), as_json=as_json)
        return
    if plan is None or data is None:
        raise InputError("Give a study and its data, as in: convnetlab study regularisers digits")
    settings = Request.of(None, model, o.settings(changes, epochs)).settings
    checked = read_plan(plan, settings, seeds=seeds, max_seeds=max_seeds, within=within, seed=seed)
    folder = out or Path("studies", f"{checked.name}-{source_name(data)}")
    result = convnetlab.study(
        checked,
        data,
        device=device,
        out=folder,
        cluster=cluster,
        processes=True,
        report=not no_report,
        **o.reading(image_size, resize, split_seed, columns, group_by),
    )
    document = result.summary.model_dump(mode="json") | {"variants": result.table()}
    use = shlex.join(["convnetlab", "fit", data, "--recipe", str(folder / "recipe.toml")])
    text = (
        f"{result}"
        + f" To use it: {use}" * bool(result.summary.recipe)
        + f"\n{_saved(folder, no_report=no_report)}"
    )
    output.show(document | {"path": str(folder)}, text, as_json=as_json)


@app.command(epilog="Example: convnetlab ensemble runs/a runs/b runs/c --out runs/all")
def ensemble(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Runs on the same data.")],
    out: Annotated[Path, Option(metavar="RUN", parser=as_path, help="The new run's folder.")],
    select: Annotated[
        bool, Option("--select", help="Keep only the members that help on held-out images.")
    ] = False,
    overwrite: o.Overwrite = False,
    no_report: o.NoReport = False,
    as_json: o.Json = False,
) -> None:
    """Make one run that averages the probabilities of several."""
    run = convnetlab.ensemble(
        runs, select=select, out=out, overwrite=overwrite, report=not no_report
    )
    _show_run(run, no_report=no_report, as_json=as_json)


app.command(epilog="Example: convnetlab explain runs/photos a.jpg --method gradcam")(
    interpret.explain
)
app.command(epilog="Example: convnetlab attack runs/photos photos/ --eps 2/255")(interpret.attack)
app.command(epilog="Example: convnetlab fool runs/photos --target cat --out cat.png")(
    interpret.fool
)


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


@app.command(epilog="Example: convnetlab export runs/photos --out photos.onnx")
def export(
    run: o.RunFolder,
    out: Annotated[Path, Option(metavar="FILE.onnx", parser=as_path, help="The file to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out.")] = False,
    as_json: o.Json = False,
) -> None:
    """Write the model as ONNX, for use without convnetlab or PyTorch."""
    found = convnetlab.export(run, out, overwrite=overwrite)
    text = (
        f"Wrote {out}: from pixels in [0, 1], (N, {', '.join(map(str, found.shape))}), to logits\n"
        f"The file's probabilities differ from the model's by at most {found.difference:.1e}"
    )
    output.show(found._asdict() | {"path": str(out)}, text, as_json=as_json)


def _show_run(run: "Run", *, no_report: bool, as_json: bool) -> None:
    folder = run.path or Path()
    about = {"counts": run.record.data.counts, "model": run.model_name, "path": str(folder)}
    scores = output.scores_text(run.metrics, run.held_out)
    text = f"{scores}\n{_saved(folder, no_report=no_report)}"
    output.show(run.metrics | about | {"held_out": run.held_out}, text, as_json=as_json)


def _saved(folder: Path, *, no_report: bool) -> str:
    page = folder / "report.html"
    return f"Saved in {folder}" + (
        "" if no_report or not page.exists() else f"; the report is {page}"
    )
