"""The commands that look into a model: explain, attack and fool."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import convnetlab
from convnetlab.cli import options as o
from convnetlab.cli import output
from convnetlab.utils.errors import ConvnetlabError, InputError
from convnetlab.utils.files import as_path, check_writable, unused_path, write_files

if TYPE_CHECKING:
    from convnetlab.models.classifier import Classifier

CLASS_MODEL = "class-model"


Folder = Annotated[
    Path | None, Option(metavar="DIR", parser=as_path, help="Where the pictures go.")
]
Steps = Annotated[int | None, Option(metavar="N", help="By default, the method's usual number.")]


def explain(
    run: o.RunFolder,
    images: Annotated[
        list[Path] | None, Argument(metavar="IMAGE...", help="Files or folders.")
    ] = None,
    method: Annotated[
        str,
        Option(
            metavar="M",
            help="gradient, loss, smoothgrad, integrated, gradcam or occlusion; "
            f"or {CLASS_MODEL}, which draws --target from no image.",
        ),
    ] = "smoothgrad",
    target: Annotated[
        str | None, Option(metavar="CLASS", help="By default, the model's answer.")
    ] = None,
    out: Folder = None,
    changes: o.Changes = None,
    check: Annotated[bool, Option("--check", help="Also test whether the maps mean much.")] = False,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Show what the model looks at."""
    from convnetlab.reports import figures, galleries, image_plots
    from convnetlab.saliency.maps import check_method
    from convnetlab.workflows.predict import read_images

    folder, options = _folder(out, "explanations"), o.settings(changes, None)
    model = convnetlab.load(run, device=device)
    if method == CLASS_MODEL:
        if target is None or images or check or options:
            raise InputError(f"{CLASS_MODEL} takes --target, and no image or other option.")
        _draw_class(model, target, folder, as_json=as_json)
        return

    check_method(method, options)
    paths, pixels = read_images(model, images or ())
    probabilities = model.probabilities(pixels)
    labels = [target or answer for answer in model.task.spell(model.task.decide(probabilities))]
    maps = convnetlab.explain(model, pixels, labels, method=method, **options)
    files = galleries.saliency_files([path.name for path in paths], pixels, maps, method)
    rows: list[dict[str, Any]] = [
        {
            "path": str(path),
            "label": label,
            "confidence": row_probabilities[model.classes.index(label)].item(),
            "picture": str(folder / name),
        }
        for path, label, row_probabilities, name in zip(
            paths, labels, probabilities, files, strict=True
        )
    ]
    text = output.predictions_text([row | {"path": row["picture"]} for row in rows])
    if check:
        found = asdict(convnetlab.check_maps(model, pixels, labels, method=method, **options))
        files[f"{method}-check.png"] = figures.figure_png(image_plots.map_check(found))
        rows, text = [row | {"check": found} for row in rows], f"{text}\n{output.check_text(found)}"
    _write_pngs({folder / name: content for name, content in files.items()})
    output.show(rows, text, as_json=as_json)


def attack(
    run: o.RunFolder,
    data: Annotated[str, Argument(metavar="DATA_OR_IMAGE", help="As for evaluate, or one image.")],
    method: Annotated[str, Option(metavar="M", help="fgsm, pgd, apgd, square or auto.")] = "pgd",
    eps: Annotated[
        str, Option(metavar="E", help="The budget, in pixel units of 0 to 1.")
    ] = "8/255",
    norm: Annotated[str, Option(metavar="linf|l2", help="How the budget is measured.")] = "linf",
    steps: Steps = None,
    restarts: Annotated[int, Option(metavar="N", help="Tries on each image.")] = 1,
    target: Annotated[str | None, Option(metavar="CLASS", help="The answer to aim for.")] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Take a random N images.")] = None,
    out: Folder = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    as_json: o.Json = False,
    columns: o.Columns = None,
    group_by: o.GroupBy = None,
) -> None:
    """Find small changes that fool the model, and the accuracy that is left."""
    from convnetlab.attacks.runner import check_attack, curve_up_to
    from convnetlab.reports import figures, galleries, image_plots
    from convnetlab.utils.terminal import show_bars
    from convnetlab.workflows.evaluate import images_to_attack

    epsilon, folder = check_attack(method, eps, norm, steps, restarts), _folder(out, "attacks")
    model = convnetlab.load(run, device=device)
    images = images_to_attack(model, data, o.pairs(columns, "--column"), group_by)
    images = images.sample(limit or len(images), seed, "attacked")
    options: dict[str, Any] = {"method": method, "eps": epsilon, "norm": norm}
    result = convnetlab.attack(
        model,
        images.images,
        images.labels,
        steps=steps,
        restarts=restarts,
        target=target,
        seed=seed,
        **options,
    )
    files = galleries.attack_files(images, result)
    if len(images) > 1 and epsilon and not target:
        epsilons, robust_mask = curve_up_to(
            result, model, images.images, progress=show_bars, **options
        )
        curve = image_plots.robustness(
            epsilons, robust_mask, images.group_ids[: robust_mask.shape[1]], norm
        )
        files["accuracy-against-eps.png"] = figures.figure_png(curve)
    _write_pngs({folder / name: content for name, content in files.items()})
    summary = result.summary(images.group_ids)
    text = output.attack_text(summary, f"{method} at ε = {eps} ({norm})", target)
    document = summary | {"pictures": [str(folder / name) for name in files]}
    output.show(document, f"{text}\nPictures are in {folder}", as_json=as_json)


def fool(
    run: o.RunFolder,
    target: Annotated[str, Option(metavar="CLASS", help="What the model should see.")],
    out: Annotated[
        Path, Option(metavar="FILE.png", parser=as_path, help="The image. A figure goes beside it.")
    ],
    start: Annotated[Path | None, Option(metavar="IMAGE", help="By default, random noise.")] = None,
    confidence: Annotated[float, Option(metavar="P", help="The probability to reach.")] = 0.99,
    penalty: Annotated[float, Option(metavar="L", help="Larger gives a smaller change.")] = 1e-3,
    steps: Annotated[int, Option(metavar="N", help="Give up after this many.")] = 1000,
    seed: o.Seed = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out.")] = False,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Change an image, or noise, until the model is sure that it shows a chosen class."""
    from convnetlab.reports import galleries
    from convnetlab.workflows.predict import read_images

    if out.suffix.lower() != ".png":
        raise InputError(f"Give --out a .png file, not {out}: lossy formats undo the change.")
    figure = out.with_name(f"{out.stem}-figure.png")
    check_writable(out.parent)
    if (out.exists() or figure.exists()) and not overwrite:
        raise InputError(f"{out} or its figure exists. Choose another --out, or add --overwrite.")
    model = convnetlab.load(run, device=device)
    image = read_images(model, [start])[1] if start else None
    result = convnetlab.fool(
        model, target, start=image, confidence=confidence, penalty=penalty, steps=steps, seed=seed
    )
    if not result.success:
        raise ConvnetlabError(
            f"Fooling failed: after {steps} steps, '{target}' has a probability of "
            f"{result.confidence:.3g}. Raise --steps, or lower --penalty or --confidence."
        )
    _write_pngs(dict(zip((out, figure), galleries.fooling_files(result), strict=True)))
    document = {"path": str(out), "label": target, "figure": str(figure)} | {
        key: getattr(result, key) for key in ("confidence", "steps", "distance")
    }
    text = (
        f"{out} is taken for '{target}' with a probability of {result.confidence:.1%}\n"
        f"That took {result.steps} steps, and a change of length {result.distance:.3g}; "
        f"the figure is {figure}"
    )
    output.show(document, text, as_json=as_json)


def _folder(out: Path | None, default: str) -> Path:
    folder = out or unused_path(Path(default))
    check_writable(folder)
    return folder


def _write_pngs(pngs: dict[Path, bytes]) -> None:
    """Write PNGs, marked as convnetlab's so that they are never taken for data."""
    from convnetlab.data.readers.own_outputs import mark_as_output

    write_files({path: mark_as_output(png) for path, png in pngs.items()})


def _draw_class(model: "Classifier", target: str, folder: Path, *, as_json: bool) -> None:
    from convnetlab.reports.encoding import enlarged, png

    picture = png(enlarged(convnetlab.class_image(model, target)))
    path = folder / f"{CLASS_MODEL}-{model.classes.index(target)}.png"  # a name may not suit a file
    _write_pngs({path: picture})
    output.show([{"label": target, "picture": str(path)}], f"Wrote {path}", as_json=as_json)
