"""`load`: the model of a stored run, or a published one."""

from convnetlab.models.classifier import Classifier
from convnetlab.models.nets.custom import CustomModel
from convnetlab.models.pretrained import is_pretrained_name, load_pretrained
from convnetlab.runs.run import Run, open_run
from convnetlab.utils.device import Hardware
from convnetlab.utils.errors import InputError
from convnetlab.utils.files import StrPath, is_path

Model = Classifier | Run | StrPath


def load(run: StrPath, *, model: CustomModel | None = None, device: str = "cpu") -> Classifier:
    """Load the model of a stored run, or a published classifier such as `timm/resnet18.a1_in1k`.

    `model` is your own module, if the run was made with one.
    """
    where = Hardware.choose(device).device
    if is_pretrained_name(run):
        return load_pretrained(str(run)).to(where)
    return open_run(run, model).model.to(where)


def as_classifier(model: Model, device: str) -> Classifier:
    """Load a model onto the device. One that is loaded already stays where it is."""
    if isinstance(model, Classifier | Run):
        return model.model if isinstance(model, Run) else model
    if not is_path(model):
        kind = type(model).__name__
        raise InputError(f"Give a Run, a Classifier or a run's folder, not a {kind}.")
    return load(model, device=device)
