"""The one training loop."""

from contextlib import ExitStack
from dataclasses import dataclass
from math import ceil, prod

import torch.nn.functional as F
from torch import Tensor, nn

from convnetlab import clock, progress
from convnetlab.classifier import Classifier
from convnetlab.conditions import Conditions
from convnetlab.data.imageset import Splits
from convnetlab.data.mapped import gather
from convnetlab.device import Number, at_least_fp32, repeatable
from convnetlab.metrics import History
from convnetlab.nets.parameters import digest_of, set_training_mode
from convnetlab.optim.levenberg import LevenbergOptimizer
from convnetlab.pixels import Size, as_float, channels_last
from convnetlab.recipe import Training
from convnetlab.regularisers.base import Context
from convnetlab.seeding import global_stream, stream
from convnetlab.train.averaging import Average
from convnetlab.train.checkpoint import Checkpoint
from convnetlab.train.examples import Examples
from convnetlab.train.monitor import Monitor, require_finite
from convnetlab.train.replay import Replayed, is_built_in
from convnetlab.train.team import Assignment, current_team

CHECKS = 12


@dataclass(frozen=True)
class Trained:
    history: History
    before_val: dict[str, Tensor]
    """If the validation images joined in: the net's weights just before."""
    cut_short: bool
    """By a deadline."""


def train(
    model: Classifier,
    training: Training,
    data: Splits,
    conditions: Conditions,
    *,
    use_val: bool = False,
) -> Trained:
    """Train `model` in place. With `use_val`, the validation images join in for the last epochs."""
    seed, hardware, device = conditions.seed, conditions.hardware, conditions.hardware.device
    net, schedule = model.to(device).net, training.schedule
    regularisers = [
        (regulariser, Context.of(regulariser, net, seed, device))
        for regulariser in training.regularisers
    ]
    images, late = (data.pool, len(data.val)) if use_val else (data.train, 0)
    examples = Examples(model, images, late, schedule, regularisers, conditions)
    val_joins = examples.early_epochs < examples.epochs
    monitor = Monitor(model, schedule, data.train, data.val, seed)
    average = Average(net, schedule.weight_averaging)
    optimiser = training.optimiser.build(net, hardware)
    full_rates = [group["lr"] for group in optimiser.param_groups]
    curvature_stream, total = stream(seed, "curvature", device), examples.total
    sizes = [schedule.size(model.framing.size, step, total) for step in range(total)]
    path = conditions.checkpoints and conditions.checkpoints / digest_of(
        model, training, model.framing, data.digest(), use_val, seed
    )

    team = current_team()
    team.summon(Assignment(model, training, data, conditions, use_val), path)

    def forward(images: Tensor, through: nn.Module = net) -> Tensor:
        with hardware.autocast():
            return at_least_fp32(through(channels_last(as_float(images))))

    def update(size: Size, rows: Tensor, rate: Number, novelty: Number) -> Tensor:
        batch = examples.batch(rows, size)
        for regulariser, context in regularisers:
            batch = regulariser.augment(batch, context)
        with ExitStack() as during:
            for regulariser, context in regularisers:
                during.enter_context(regulariser.during_step(context))
            own, weight = team.part_of(len(batch.images))
            logits = forward(batch.images[own], shared_net)
            loss = weight * F.cross_entropy(logits, batch.targets[own])
            (loss + sum(r.penalty(context) for r, context in regularisers)).backward()
        if examples.oversupply > 1:
            all_logits = team.joined(logits.detach(), len(batch.rows))
            examples.difficulty.note(batch.rows, all_logits, examples.labels[batch.rows])

        for group, full_rate in zip(optimiser.param_groups, full_rates, strict=True):
            group["lr"] = full_rate * rate
        optimiser.step()
        optimiser.zero_grad()
        for regulariser, context in regularisers:
            regulariser.after_update(context)
        average.update(novelty)
        return loss.detach()

    set_training_mode(model)
    with (
        repeatable(),
        global_stream(seed, "random layers", device) as generators,
        ExitStack() as stack,
    ):
        generators += [curvature_stream, examples.difficulty.generator]
        generators += [context.generator for _, context in regularisers]
        memory = examples.memory() | average.mean
        checkpoint = Checkpoint(path, net, optimiser, memory, monitor, generators)
        done = checkpoint.restore()
        shared_net = stack.enter_context(team.sharing(net))
        is_replayed = examples.images.is_cuda and team.size == 1 and is_built_in(net)
        run_update = Replayed(update, optimiser, generators) if is_replayed else update
        work = sum(map(prod, sizes[done:]))
        advance = stack.enter_context(progress.bar("Training", work))
        pace = clock.Pace(work, starts_slowly=is_replayed)

        for step in examples.steps(done):
            is_late = monitor.history and clock.seconds_left() < 0
            if is_late or (step.opens_epoch and team.agreed(monitor.out_of_patience())):
                break
            if step.opens_epoch and isinstance(optimiser, LevenbergOptimizer):
                sample = gather(examples.images, step.order[: optimiser.samples]).to(device)
                optimiser.measure(forward, model.views(sample)[0], curvature_stream)

            rate, novelty = schedule.rate(step.number, total), average.novelty(step.number)
            loss = run_update(sizes[step.number], step.rows, rate, novelty)

            done, to_go = step.number + 1, examples.early_epochs - 1 - step.epoch
            is_due = schedule.patience or to_go % ceil(examples.epochs / CHECKS) == 0
            if step.closes_epoch:
                require_finite(team.total(loss), done)
            if to_go >= 0 and ((step.closes_epoch and is_due) or clock.seconds_left() < 0):
                with average.in_place():
                    monitor.check(done, done / examples.batches, keep=val_joins)
            advance(prod(sizes[step.number]))
            pace(prod(sizes[step.number]))
            checkpoint.save_if_due(done)
        checkpoint.save(done)

    net.load_state_dict(monitor.kept_weights if schedule.patience else average.weights())
    model.eval()
    cut_short = done < total and not monitor.out_of_patience()
    return Trained(monitor.history, monitor.kept_weights if val_joins else {}, cut_short)
