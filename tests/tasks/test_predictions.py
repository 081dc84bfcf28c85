import torch
from hypothesis import given
from hypothesis import strategies as st

from convnetlab.tasks.predictions import Predictions, find_rows, on_shared_images
from convnetlab.tasks.single_label import SingleLabel

IDS = st.lists(st.integers(-3, 3).map(lambda n: n * 2**61 + 12345), max_size=12)


@given(IDS, IDS)
def test_rows_are_found_as_a_slow_search_finds_them(ids, among):
    free, wanted = list(enumerate(among)), []
    for own in ids:
        match = next((pair for pair in free if pair[1] == own), None)
        wanted.append(match[0] if match else -1)
        free = [pair for pair in free if pair != match]
    assert find_rows(torch.tensor(ids).long(), torch.tensor(among).long()).tolist() == wanted


def test_shared_images_are_those_with_one_id_and_one_label():
    def predictions(ids, labels):
        ids = torch.tensor(ids)
        return Predictions(
            SingleLabel(("a", "b")), ids[:, None] / 10, torch.tensor(labels), ids, ids
        )

    parts = on_shared_images(
        [predictions([1, 2, 3, 4], [0, 0, 1, 1]), predictions([4, 3, 1], [1, 0, 0])]
    )
    for part in parts:
        assert (part.ids.tolist(), part.labels.tolist()) == ([1, 4], [0, 1])
        torch.testing.assert_close(part.outputs[:, 0], torch.tensor([0.1, 0.4]))
