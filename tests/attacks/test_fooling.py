import pytest
import torch
from torch import nn

import convnetlab as cnl


@pytest.mark.parametrize("from_noise", [False, True])
def test_it_reaches_the_confidence_on_the_8_bit_image(stored_run, data, from_noise):
    model, start = cnl.load(stored_run), data.test.images[data.test.labels == 0][0]
    result = cnl.fool(model, "down", start=None if from_noise else start)
    [prediction] = cnl.predict(model, (result.image * 255).round().byte())
    assert result.success
    assert (prediction["label"], prediction["confidence"]) == ("down", result.confidence)
    assert result.confidence >= 0.99


def test_it_settles_at_the_minimum_so_a_larger_penalty_gives_a_smaller_change():
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 2, bias=False))
    start, distances = torch.full((1, 8, 8), 128 / 255), []
    slope = (net[1].weight[1] - net[1].weight[0]).detach()
    for penalty in (0.3, 1):
        result = cnl.fool(net, 1, start=start, penalty=penalty, steps=200)
        stationary = (1 - result.confidence) * slope / penalty
        torch.testing.assert_close(
            (result.image - start).flatten(), stationary, atol=1 / 255, rtol=0
        )
        assert (result.success, result.steps) == (False, 200)
        distances.append(result.distance)
    assert distances[0] > distances[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "dwon"}, "Did you mean 'down'"),
        ({"target": 0, "confidence": 99}, "between 0 and 1"),
        ({"target": 0, "penalty": -1}, "zero or more"),
    ],
)
def test_bad_arguments(stored_run, arguments, message):
    with pytest.raises(cnl.InputError, match=message):
        cnl.fool(cnl.load(stored_run), **arguments)
