"""The test error of the search's choice, beside that of each candidate that it tried."""

import argparse
import time
from pathlib import Path

from convnetlab.data.loading import ReadOptions, load_for_training
from convnetlab.selection.effort import EFFORTS, Effort
from convnetlab.selection.request import Request
from convnetlab.selection.scoring import Scored
from convnetlab.selection.search import ModelSearch
from convnetlab.selection.select import select_model
from convnetlab.training.context import RunContext
from convnetlab.utils.device import Hardware


def measure(folder: Path, effort: Effort, *, with_candidates: bool) -> None:
    started, context = time.process_time(), RunContext(0, Hardware.choose())
    data = load_for_training(folder, ReadOptions(), None, largest_side=effort.largest_side)
    search = ModelSearch(data, context)
    winner = select_model(Request({}), search, effort)
    wrong = 1 - winner.result.predict(data.test, context).is_right.double()
    seconds = time.process_time() - started
    print(f"{folder.name}: {wrong.mean():.1%} wrong in {seconds:.0f} s, {winner.name}", flush=True)
    for other in search.log.outcomes:
        if not isinstance(other, Scored):
            continue
        line = f"  {other.name}: {other.error:.1%} of {len(other.held_out)} held out"
        if with_candidates:
            theirs = 1 - other.result.predict(data.test, context).is_right.double()
            noise = (theirs - wrong).std() / len(wrong) ** 0.5
            line += f", {theirs.mean():.1%} of the test set (the difference ±{2 * noise:.1%})"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--effort", choices=EFFORTS, default="normal")
    parser.add_argument("--candidates", action="store_true", help="test each of them too")
    arguments = parser.parse_args()
    for folder in arguments.folders:
        measure(folder, EFFORTS[arguments.effort], with_candidates=arguments.candidates)
