"""Everything that depends on the kind of label. No other package applies a softmax or an argmax."""

from collections.abc import Sequence

from convnetlab.tasks.base import Task
from convnetlab.tasks.single_label import SingleLabel

TASKS: dict[str, type[Task]] = {task.name: task for task in (SingleLabel,)}
"""The first that `accepts` a data set's labels is its task, so the most general comes last."""


def task_for(labels: Sequence[str]) -> type[Task]:
    """Find the kind of task that labels, as the source spells them, ask for."""
    return next(task for task in TASKS.values() if task.accepts(labels))
