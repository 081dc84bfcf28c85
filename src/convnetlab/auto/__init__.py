"""Choosing what the user left open, from the training and validation images alone."""

from collections.abc import Mapping
from typing import Any

from convnetlab.auto.contest import Choice, Contest
from convnetlab.auto.ladder import climb
from convnetlab.auto.suiting import DINO, is_photo_sized, suit
from convnetlab.conditions import Conditions
from convnetlab.data.imageset import Splits
from convnetlab.errors import InputError
from convnetlab.recipe import Recipe

__all__ = ["Choice", "check_settings", "choose", "named_recipes"]

MEMBERS = "members"


def check_settings(given: Mapping[str, Any]) -> None:
    """Before the data is read, refuse settings that suit no model that could be chosen."""
    if MEMBERS in given:
        _members(given)
        return
    models = ["fastnet", DINO] if given.get("model", "auto") == "auto" else [given["model"]]
    errors = []
    for model in models:
        try:
            Recipe(**{**given, "model": model})
        except InputError as error:
            errors.append(error)
    if len(errors) == len(models):
        raise min(errors, key=lambda error: "does not apply" in str(error))


def named_recipes(given: Mapping[str, Any]) -> list[Recipe]:
    """The recipes whose models the settings name, before they are suited to any data."""
    if MEMBERS in given:
        return _members(given)
    return [] if given.get("model", "auto") == "auto" else [Recipe(**given)]


def choose(given: Mapping[str, Any], data: Splits, conditions: Conditions) -> Choice:
    """Learn the model that the settings describe or, if they leave it open, the best one."""
    contest, given = Contest(data, conditions), dict(given)
    if MEMBERS in given:
        members = [contest.insist(recipe.model, recipe) for recipe in _members(given)]
        return contest.close(contest.team(members))
    if given.get("model", "auto") == "auto":
        if given.keys() <= {"model", "balance"}:
            return contest.close(climb(contest, given.get("balance")))
        given["model"] = DINO if is_photo_sized(data) else "fastnet"
        contest.note(
            f"With settings given, no models are compared. Images of {data.format.height}×"
            f"{data.format.width} pixels get {given['model']}."
        )
    recipe = suit(given, contest)
    return contest.close(contest.insist(recipe.model, recipe))


def _members(given: Mapping[str, Any]) -> list[Recipe]:
    members = given[MEMBERS]
    if others := given.keys() - {MEMBERS}:
        raise InputError(f"An ensemble's recipe takes '{min(others)}' only inside its [[members]].")
    if not (isinstance(members, list) and members and all(isinstance(m, dict) for m in members)):
        raise InputError("Give each of an ensemble's recipes as a [[members]] table.")
    return [Recipe(**member) for member in members]
