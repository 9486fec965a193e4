import numpy as np
import pytest
import torch

from lit_data import BatchLayout, LitDataError, Normalization
from lit_data.loading import collation
from lit_data.loading.buffers import Buffer
from tests.support import digest, noise

LAYOUT = BatchLayout(
    {"image": Normalization((0.5,), (0.5,)), "crops": Normalization((0.5,), (0.25,))},
    valid={"crops": "valid"},
    shared=("bucket",),
)


def collate(*samples, uint8=False, layout=LAYOUT):
    named = [{"sample_id": f"s{n}"} | sample for n, sample in enumerate(samples)]
    tensors = [collation.as_tensors(layout, sample) for sample in named]
    return collation.collate(layout, tensors, dirty_buffer, uint8).unpack()


def dirty_buffer(size):
    return Buffer(np.full(size, 77, np.uint8))


def test_each_kind_of_value_is_collated():
    sample = {
        "text": "a",
        "count": 1,
        "half": np.float16(0.5),
        "flag": True,
        "nested": {"sigma": 1.5, "name": "b"},
        "labels": ["x", "y"],
        "empty": np.zeros((0, 4), np.float32),
        "reversed": np.arange(3)[::-1],
        "brain": torch.ones(2, dtype=torch.bfloat16),
        "bucket": [(1, 2, 3)],
        "image": noise(2, 3),
    }
    batch = collate(sample, sample)
    assert list(batch) == ["image", *list(sample)[:-1], "sample_id"]
    assert digest({name: batch[name] for name in list(sample)[:-1]}) == digest(
        {
            "text": ["a", "a"],
            "count": torch.tensor([1, 1]),
            "half": torch.tensor([0.5, 0.5], dtype=torch.float16),
            "flag": torch.tensor([True, True]),
            "nested": {"sigma": torch.tensor([1.5, 1.5]), "name": ["b", "b"]},
            "labels": [["x", "y"], ["x", "y"]],
            "empty": torch.zeros(2, 0, 4),
            "reversed": torch.tensor([[2, 1, 0]] * 2),
            "brain": torch.ones(2, 2, dtype=torch.bfloat16),
            "bucket": [(1, 2, 3)],
        }
    )


def test_unused_slots_are_zero_and_both_ways_agree_exactly():
    crops = np.stack([noise(5, 7, seed) for seed in range(3)])
    sample = {"image": noise(9, 4), "crops": crops, "valid": np.array([True, False, True])}
    batch, as_bytes = collate(sample), collate(sample, uint8=True)
    expected = (torch.from_numpy(crops).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    expected[1] = 0
    torch.testing.assert_close(batch["crops"][0], expected)
    assert not as_bytes["crops"][0, 1].any()
    assert digest(LAYOUT.to_float(as_bytes)) == digest(LAYOUT.to_float(batch)) == digest(batch)
    assert np.array_equal(LAYOUT.to_levels(batch, "image")[0], sample["image"])


def test_a_tuple_of_arrays_becomes_a_list_of_tensors():
    sample = {"scales": (np.zeros((1, 1)), np.ones((2, 2)))}
    assert [scale.shape for scale in collate(sample, sample)["scales"]] == [(2, 1, 1), (2, 2, 2)]


def test_a_mean_for_each_channel_is_required():
    layout = BatchLayout({"image": Normalization((0, 0), (1, 1))})
    with pytest.raises(LitDataError, match=r"shape \(3, 4, 4\) and 2 means"):
        collate({"image": noise(4, 4)}, layout=layout)


def test_images_that_are_float_already_pass_unchanged():
    assert collate({"image": np.full((2, 2, 3), 9, np.float32)})["image"].unique().tolist() == [9]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"image": noise(2, 3)}, r"`image`.*'s0' has \(\(3, 2, 2\).*'s1' has \(\(3, 2, 3\)"),
        ({"image": noise(2, 2), "extra": 1}, "fields.*'s1' has.*extra"),
    ],
)
def test_unlike_samples_are_named(other, message):
    with pytest.raises(LitDataError, match=message):
        collate({"image": noise(2, 2)}, other)
