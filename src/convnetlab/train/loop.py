"""The one training loop."""

from contextlib import ExitStack
from math import ceil

import torch.nn.functional as F
from torch import Tensor

from convnetlab import progress
from convnetlab.classifier import Classifier
from convnetlab.data.imageset import ImageSet
from convnetlab.data.mapped import gather
from convnetlab.device import Hardware, at_least_fp32, repeatable
from convnetlab.nets.parameters import set_training_mode
from convnetlab.optim.levenberg import LevenbergOptimizer
from convnetlab.pixels import as_float, channels_last
from convnetlab.recipe import Training
from convnetlab.regularisers.base import Context
from convnetlab.seeding import global_stream, stream
from convnetlab.train.averaging import Average
from convnetlab.train.examples import Examples
from convnetlab.train.monitor import History, Monitor, require_finite

CHECKS = 12


def train(
    model: Classifier,
    training: Training,
    images: ImageSet,
    val: ImageSet,
    seed: int,
    hardware: Hardware,
) -> History:
    """Train `model` in place."""
    net, schedule, device = model.to(hardware.device).net, training.schedule, hardware.device
    regularisers = [
        (regulariser, Context(net, stream(seed, type(regulariser).__name__, device)))
        for regulariser in training.regularisers
    ]
    examples = Examples(model, images, regularisers, hardware)
    monitor = Monitor(model, schedule, images, val, seed)
    average = Average(net, schedule.weight_averaging)
    optimiser = training.optimiser.build(net, hardware)
    full_rates = [group["lr"] for group in optimiser.param_groups]
    total = schedule.total_steps(len(examples))
    curvature_stream = stream(seed, "curvature", device)

    def forward(images: Tensor) -> Tensor:
        with hardware.autocast():
            return at_least_fp32(net(channels_last(as_float(images))))

    set_training_mode(model)
    step, sizes = 0, [schedule.size(model.framing.size, step, total) for step in range(total)]
    epochs = ceil(total / schedule.batches(len(examples)))
    with (
        repeatable(),
        global_stream(seed, "random layers", device),
        progress.bar("Training", sum(height * width for height, width in sizes)) as advance,
    ):
        for epoch, order in zip(range(epochs), examples.orders(seed), strict=False):
            if isinstance(optimiser, LevenbergOptimizer):
                sample = gather(examples.images, order[: optimiser.samples]).to(device)
                optimiser.measure(forward, model.views(sample)[0], curvature_stream)

            for rows in order.tensor_split(schedule.batches(len(examples)))[: total - step]:
                batch = examples.batch(rows, sizes[step], epoch)
                for regulariser, context in regularisers:
                    batch = regulariser.augment(batch, context)
                with ExitStack() as during:
                    for regulariser, context in regularisers:
                        during.enter_context(regulariser.during_step(context))
                    loss = F.cross_entropy(forward(batch.images), batch.targets)
                    (loss + sum(r.penalty(context) for r, context in regularisers)).backward()

                for group, full_rate in zip(optimiser.param_groups, full_rates, strict=True):
                    group["lr"] = full_rate * schedule.rate(step, total)
                optimiser.step()
                optimiser.zero_grad()
                for regulariser, context in regularisers:
                    regulariser.after_update(context)
                average.update(step)
                advance(sizes[step][0] * sizes[step][1])
                step += 1

            require_finite(loss, step)
            if schedule.patience or (epochs - 1 - epoch) % ceil(epochs / CHECKS) == 0:
                with average.in_place():
                    monitor.check(step, step / schedule.batches(len(examples)))
                if monitor.out_of_patience():
                    break
    net.load_state_dict(monitor.best_weights or average.weights())
    model.eval()
    return monitor.history
