"""Running trials: those that are not in the cache, here or on an executor."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import replace

from convnetlab.data.image_set import Splits
from convnetlab.studies.trial import Job, Trial, TrialCache, run_trial
from convnetlab.training.context import RunContext
from convnetlab.utils.progress import track

logger = logging.getLogger(__name__)


class TrialRunner:
    """Runs each job once, however often it is asked for."""

    def __init__(
        self, data: Splits, context: RunContext, cache: TrialCache | None, executor: Executor | None
    ) -> None:
        self.data, self.context, self.cache, self.executor = data, context, cache, executor
        self._done: dict[Job, Trial] = {}
        self._stages_begun: set[str] = set()

    def run(self, jobs: Sequence[Job], stage: str) -> list[Trial]:
        """Return each job's trial. `stage` names the work for the progress callback."""
        waiting = [job for job in dict.fromkeys(jobs) if not self._is_done(job)]
        if stage not in self._stages_begun and len(waiting) < len(set(jobs)):
            done = len(set(jobs)) - len(waiting)
            logger.info(f"{stage} starts with {len(jobs)} runs, {done} of them already done.")
        self._stages_begun.add(stage)
        with track(self.context.progress if waiting else None, stage, len(waiting)) as advance:
            for job, trial in self._as_they_finish(waiting):
                self._done[job] = trial
                if self.cache and "refused" not in trial.facts:  # memory may be free next time
                    self.cache.put(job, trial)
                if self.context.checkpoints:
                    shutil.rmtree(self.context.checkpoints / job.digest(), ignore_errors=True)
                advance(1)
        return [self._done[job] for job in jobs]

    def _is_done(self, job: Job) -> bool:
        """Say whether a job has been run, now or for an earlier study in the same folder."""
        if job not in self._done and self.cache and (trial := self.cache.get(job)):
            self._done[job] = trial
        return job in self._done

    def _as_they_finish(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Trial]]:
        if self.executor is None:
            yield from ((job, run_trial(job, self.data, self.context)) for job in jobs)
            return
        # Workers may be on other machines, without this one's folder or callback.
        context = replace(self.context, progress=None, checkpoints=None)
        futures = {self.executor.submit(run_trial, job, self.data, context): job for job in jobs}
        try:
            for future in as_completed(futures):
                yield futures[future], future.result()
        finally:
            for future in futures:
                future.cancel()
