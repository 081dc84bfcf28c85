"""The one training loop."""

from contextlib import ExitStack
from dataclasses import dataclass
from math import ceil, prod
from typing import NamedTuple

from torch import Tensor, nn

from convnetlab.data.chunked import gather
from convnetlab.data.image_set import Splits
from convnetlab.models.classifier import Classifier
from convnetlab.models.modules import copy_of, digest_of, set_training_mode
from convnetlab.training.averaging import WeightAverage
from convnetlab.training.batches import BatchSource
from convnetlab.training.checkpoint import Checkpoint
from convnetlab.training.context import RunContext
from convnetlab.training.cuda_graph import CudaGraphStep, is_built_in
from convnetlab.training.history import History
from convnetlab.training.monitor import Monitor, require_finite
from convnetlab.training.optimisers.levenberg import LevenbergOptimizer
from convnetlab.training.recipe import TrainingSettings
from convnetlab.training.regularisers.base import RegulariserContext
from convnetlab.utils.deadline import Pace
from convnetlab.utils.device import Number, at_least_fp32, repeatable
from convnetlab.utils.pixels import Size, as_float, channels_last
from convnetlab.utils.progress import track
from convnetlab.utils.seeding import global_stream, stream


@dataclass(frozen=True)
class TrainingOutcome:
    """What `train` returns. The model itself is trained in place."""

    history: History
    before_val: dict[str, Tensor]
    """If the validation images joined in: the net's weights just before."""
    cut_short: bool
    """By a deadline."""


class TrainingJob(NamedTuple):
    """What rank 0 sends to the other ranks, so that they start the same training."""

    model: Classifier
    training: TrainingSettings
    data: Splits
    use_val: bool
    checkpoint: dict[str, bytes]
    """The file to go on from, by its name, if there is one."""


def train(
    model: Classifier,
    training: TrainingSettings,
    data: Splits,
    context: RunContext,
    *,
    use_val: bool = False,
) -> TrainingOutcome:
    """Train `model` in place. With `use_val`, the validation images join in for the last epochs."""
    seed, hardware, device = context.seed, context.hardware, context.hardware.device
    net, schedule = model.to(device).net, training.schedule
    regularisers = [
        (regulariser, RegulariserContext.of(regulariser, model, seed))
        for regulariser in training.regularisers
    ]
    images, val_count = (data.pool, len(data.val)) if use_val else (data.train, 0)
    examples = BatchSource(model, images, val_count, schedule, regularisers, context)
    val_joins = examples.early_epochs < examples.epochs
    monitor = Monitor(model, schedule, data.train, data.val, seed)
    average = WeightAverage(net, schedule.weight_averaging)
    optimiser = training.optimiser.build(net, hardware)
    full_rates = [group["lr"] for group in optimiser.param_groups]
    curvature_stream, total = stream(seed, "curvature", device), examples.total
    sizes = [schedule.size(model.view_config.size, step, total) for step in range(total)]
    path = context.checkpoints and context.checkpoints / digest_of(
        model, training, model.view_config, data.digest(), use_val, seed
    )

    ranks, deadline, task = context.ranks, context.deadline, model.task
    if ranks.size > 1 and ranks.rank == 0:
        saved = {path.name: path.read_bytes()} if path and path.exists() else {}
        ranks.broadcast(TrainingJob(copy_of(model).cpu(), training, data, use_val, saved))

    def forward(images: Tensor, through: nn.Module = net) -> Tensor:
        with hardware.autocast():
            return at_least_fp32(through(channels_last(as_float(images))))

    def update(size: Size, rows: Tensor, lr_factor: Number, average_rate: Number) -> Tensor:
        batch = examples.batch(rows, size)
        for regulariser, own_context in regularisers:
            batch = regulariser.augment(batch, own_context)
        with ExitStack() as step_hooks:
            for regulariser, own_context in regularisers:
                step_hooks.enter_context(regulariser.during_step(own_context))
            shard, weight = ranks.shard(len(batch.images))
            logits = forward(batch.images[shard], parallel_net)
            loss = weight * task.loss(logits, batch.targets[shard])
            (loss + sum(r.penalty(c) for r, c in regularisers)).backward()
        if examples.oversampling > 1:
            all_logits = ranks.all_gather(logits.detach(), len(batch.rows))
            losses = task.log_odds_against(all_logits, examples.labels[batch.rows])
            examples.sampler.update(batch.rows, losses)

        for group, full_rate in zip(optimiser.param_groups, full_rates, strict=True):
            group["lr"] = full_rate * lr_factor
        optimiser.step()
        optimiser.zero_grad()
        for regulariser, own_context in regularisers:
            regulariser.after_update(own_context)
        average.update(average_rate)
        return loss.detach()

    set_training_mode(model)
    with (
        repeatable(),
        global_stream(seed, "random layers", device) as generators,
        ExitStack() as stack,
    ):
        generators += [curvature_stream, examples.sampler.generator]
        generators += [own_context.generator for _, own_context in regularisers]
        extra_state = examples.state() | average.mean
        checkpoint = Checkpoint(path, net, optimiser, extra_state, monitor, generators)
        done = checkpoint.restore()
        parallel_net = stack.enter_context(ranks.data_parallel(net))
        uses_cuda_graph = examples.images.is_cuda and ranks.size == 1 and is_built_in(net)
        run_update = CudaGraphStep(update, optimiser, generators) if uses_cuda_graph else update
        work = sum(map(prod, sizes[done:]))
        advance = stack.enter_context(track(context.progress, "Training", work))
        pace = Pace(deadline, work, starts_slowly=uses_cuda_graph)

        for step in examples.steps(done):
            is_late = monitor.history and deadline.has_passed()
            if is_late or (step.starts_epoch and ranks.broadcast(monitor.out_of_patience())):
                break
            if step.starts_epoch and isinstance(optimiser, LevenbergOptimizer):
                sample = gather(examples.images, step.order[: optimiser.samples]).to(device)
                optimiser.estimate_curvature(
                    task, forward, model.views(sample)[0], curvature_stream
                )

            lr_factor, average_rate = (
                schedule.rate(step.number, total),
                average.update_rate(step.number),
            )
            loss = run_update(sizes[step.number], step.rows, lr_factor, average_rate)

            done, epochs_left = step.number + 1, examples.early_epochs - 1 - step.epoch
            is_due = (
                schedule.patience or epochs_left % ceil(examples.epochs / context.curve_points) == 0
            )
            if step.ends_epoch:
                require_finite(ranks.all_reduce(loss), done)
            if epochs_left >= 0 and ((step.ends_epoch and is_due) or deadline.has_passed()):
                with average.swapped_in():
                    monitor.check(
                        done, done / examples.batches, keep=val_joins, is_last=done == total
                    )
            advance(prod(sizes[step.number]))
            pace(prod(sizes[step.number]))
            checkpoint.save_if_due(done)
        checkpoint.save(done)

    net.load_state_dict(monitor.kept_weights if schedule.patience else average.weights())
    if cut_short := done < total and not monitor.out_of_patience():
        net.load_state_dict(monitor.with_current_statistics().net.state_dict())
    model.eval()
    val_joined = val_joins and done > examples.early_epochs * examples.batches
    return TrainingOutcome(monitor.history, monitor.kept_weights if val_joined else {}, cut_short)
