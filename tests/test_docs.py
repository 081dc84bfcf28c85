import re
from pathlib import Path

import pytest

from convnetlab.nets import NETS
from convnetlab.nets.backbone import Timm
from convnetlab.optim import OPTIMISERS
from convnetlab.optim.schedule import Schedule
from convnetlab.recipe import Design, Sample
from convnetlab.regularisers import REGULARISERS

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_python_examples_run(name):
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL)), {})


def test_every_setting_is_documented():
    parts = [*NETS.values(), Timm, *OPTIMISERS.values(), *REGULARISERS, Schedule, Design, Sample]
    settings = {name for part in parts for name in part.model_fields} - {"model"}
    assert settings <= set(re.findall(r"`(\w+)", PAGES["recipes.md"]))
