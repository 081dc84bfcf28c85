import tomllib
from collections import Counter

import pytest

import convnetlab as cnl
from convnetlab import Recipe
from convnetlab.models.registry import NETS
from convnetlab.training.optimisers import OPTIMISERS
from convnetlab.training.optimisers.schedule import Schedule
from convnetlab.training.recipe import DataSettings, NetOptions, read_recipe
from convnetlab.training.regularisers import REGULARISERS
from convnetlab.utils.toml_files import built_in_names

BACKBONE = "timm/resnet18.a1_in1k"


@pytest.mark.parametrize("name", built_in_names("convnetlab.training.recipes"))
def test_built_in_recipes_survive_toml(name):
    recipe = Recipe(**read_recipe(name))
    assert Recipe.restore(tomllib.loads(recipe.toml())) == recipe
    assert Recipe(**tomllib.loads(recipe.toml())) == recipe
    assert Recipe(**recipe.distinctive_settings()) == recipe


def test_infinity_survives_a_stored_run(data):
    cnl.fit(data, model="multistage", widths=[2, 2], pool_power="inf", steps=1, out="run")
    assert cnl.open_run("run").recipe.net.pool_power == float("inf")


def test_no_two_parts_of_a_recipe_claim_one_setting():
    for net in NETS.values():
        for optimiser in OPTIMISERS.values():
            parts = [net, optimiser, DataSettings, NetOptions, Schedule, *REGULARISERS]
            assert max(Counter(name for part in parts for name in part.model_fields).values()) == 1


def test_a_recipe_is_a_frozen_value():
    recipe = Recipe(model="lenet")
    assert recipe.change(dropout=0.5) == Recipe(model="lenet", dropout=0.5) != recipe
    assert len({recipe, Recipe(model="lenet")}) == 1
    with pytest.raises(AttributeError):
        recipe.model = "mlp"


def test_a_change_drops_the_settings_of_what_it_replaces():
    recipe = Recipe(model="fastnet", widths=[8], mixup=0.2)
    assert recipe.change(optimiser="adamw")["lr"] == Recipe(model="lenet")["lr"]
    assert recipe.change(steps=5)["epochs"] == 0
    assert recipe.change(model="mlp") == Recipe(model="mlp", mixup=0.2)


def test_training_settings_turn_a_probe_into_fine_tuning():
    assert Recipe(model=BACKBONE).training is None
    assert Recipe(model=BACKBONE, epochs=2)["finetune"]
    assert Recipe(model=BACKBONE).change(epochs=2) == Recipe(model=BACKBONE, epochs=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dropuot": 0.5}, "Did you mean 'dropout'"),
        ({"model": "lenett"}, "Did you mean 'lenet'"),
        ({"optimiser": "adam"}, "Did you mean 'adamw'"),
        ({"model": "mlp", "widths": 3}, "does not apply to the model mlp"),
        ({"damping": 0.1}, "does not apply to the optimiser muon"),
        ({"model": BACKBONE, "finetune": False, "lr": 0.1}, "needs finetune=true"),
        ({"dropout": 1}, "dropout = 1"),
        ({"lr": float("nan")}, "lr = nan"),
        ({"epochs": 0}, "epochs"),
        ({"epochs": 2, "steps": 2}, "exactly one of epochs and steps"),
        ({"model": "lenet", "kernels": [3, 3, 3]}, "one for each of the 2 widths"),
        ({"l2": 0.1}, "fixed_norm cancels"),
        ({"noisy_copies": 3}, "does nothing without 'input_noise'"),
        ({"model": "lenet", "tta": True}, "tta needs"),
        ({"model": "lenet", "scales": [0.5, 1]}, "scales needs"),
        ({"seed": 1}, "--seed"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(settings, message):
    with pytest.raises(cnl.InputError, match=message):
        Recipe(**settings)


def test_a_file_is_laid_over_the_model_and_settings_over_the_file(data, tmp_path):
    (tmp_path / "mine.toml").write_bytes(
        '\ufeffmodel = "mlp"\r\nhidden = 4\r\nepochs = 9\r\n'.encode()
    )
    assert cnl.fit(data, "mine.toml", steps=2).recipe == Recipe(model="mlp", hidden=[4], steps=2)


def test_naming_the_usual_optimiser_keeps_a_given_rate(data, tiny):
    assert cnl.fit(data, tiny | {"lr": 1e-4}, optimiser="adamw").recipe["lr"] == 1e-4
