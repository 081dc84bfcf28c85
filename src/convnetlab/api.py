"""The public names, which `convnetlab` exports. The command line calls these same functions."""

from convnetlab.attacks.fooling import Fooling, fool
from convnetlab.attacks.runner import Attack, attack
from convnetlab.data.decoding.decode import read_image
from convnetlab.data.image_set import ImageSet, Splits
from convnetlab.data.loading import load_data
from convnetlab.models.classifier import Classifier
from convnetlab.reports import NotebookRenderer
from convnetlab.runs.audit import Audit
from convnetlab.runs.run import Run, open_run
from convnetlab.saliency.checks import MapCheck, check_maps
from convnetlab.saliency.class_images import class_image
from convnetlab.saliency.maps import explain
from convnetlab.studies.results import Study
from convnetlab.training.recipe import Recipe
from convnetlab.utils.display import Displayable
from convnetlab.utils.errors import ConvnetlabError, DivergedError, InputError
from convnetlab.utils.progress import ProgressUpdate
from convnetlab.utils.terminal import quiet
from convnetlab.workflows.check import check
from convnetlab.workflows.ensemble import ensemble
from convnetlab.workflows.evaluate import evaluate
from convnetlab.workflows.export import export
from convnetlab.workflows.fit import fit
from convnetlab.workflows.load import load
from convnetlab.workflows.predict import predict
from convnetlab.workflows.report import report
from convnetlab.workflows.study import study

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
    "ProgressUpdate",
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

Displayable.renderer = NotebookRenderer()
