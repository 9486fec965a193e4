"""What a user's `load` may return and draw."""

import random

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from lit_data import BaseDataModule, BatchLayout, LoaderOptions, Normalization, RecordDataset
from tests.servers import http_server  # noqa: F401
from tests.support import noise

IMAGE = noise(6, 8)
FIRST = torch.from_numpy(IMAGE).permute(2, 0, 1)


def own(load, overlaps=False, mean=(0.0,), **arguments):
    class Records(RecordDataset):
        overlaps_reads = overlaps

        def __len__(self):
            return 16

        def sample_id(self, record):
            return str(record)

        def load(self, record, rng):
            return load(self, rng)

    class Data(BaseDataModule):
        layout = BatchLayout({"image": Normalization(mean, (1.0,) * len(mean))}, ragged=("boxes",))

        def build_dataset(self, split):
            return Records(self.storage)

    return Data(**{"loader": LoaderOptions(uint8=True)} | arguments)


@pytest.mark.parametrize(
    "image",
    [IMAGE, torch.from_numpy(IMAGE), FIRST, FIRST.numpy(), *map(tv_tensors.Image, (FIRST, IMAGE))],
    ids=["last", "last, tensor", "first", "first, array", "tv_tensor", "tv_tensor, last"],
)
@pytest.mark.parametrize("mean", [(0.0,), (0.0,) * 3])
@pytest.mark.parametrize(
    "transform", [None, lambda sample, rng: sample], ids=["plain", "transformed"]
)
def test_channels_may_come_first_or_last(image, mean, transform):
    data = own(lambda *_: {"image": image}, mean=mean, transform=transform)
    assert torch.equal(data.batch_at(0)["image"][0], FIRST)


@pytest.mark.parametrize(
    ("loaded", "batched"),
    [((13, 64, 48), (13, 64, 48)), ((8, 16, 12), (12, 8, 16)), ((4, 4, 16), (16, 4, 4))],
)
def test_an_image_may_have_many_channels(loaded, batched):
    data = own(lambda *_: {"image": torch.zeros(loaded, dtype=torch.uint8)})
    assert data.batch_at(0)["image"].shape[1:] == batched


def test_so_may_those_that_a_transform_returns():
    data = own(lambda *_: {"image": IMAGE}, transform=lambda sample, rng: {"image": IMAGE})
    assert torch.equal(data.batch_at(0)["image"][0], FIRST)


@pytest.mark.parametrize("image", [IMAGE, tv_tensors.Image(FIRST)], ids=["array", "tv_tensor"])
@pytest.mark.parametrize("where", ["transform", "batch"])
def test_a_v2_flip_moves_masks_and_boxes_with_the_image(image, where):
    flip, mask = v2.RandomHorizontalFlip(1), tv_tensors.Mask(FIRST[0])
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYXY", canvas_size=(6, 8))
    transform = (lambda sample, rng: flip(sample)) if where == "transform" else None
    sample = {"image": image, "mask": mask, "boxes": boxes}
    batch = next(
        iter(own(lambda *_: sample, transform=transform, num_workers=1).train_dataloader())
    )
    batch = flip(batch) if where == "batch" else batch
    assert torch.equal(batch["image"][0], FIRST.flip(-1))
    assert torch.equal(batch["mask"][0], FIRST[0].flip(-1))
    assert batch["boxes"][0].tolist() == [[6, 1, 8, 3]]
    assert (type(batch["mask"]), batch["boxes"][0].canvas_size) == (tv_tensors.Mask, (6, 8))


def global_draws():
    return [random.random(), np.random.rand(), torch.rand(1).item()]  # noqa: NPY002


def draws_of(data, rank=0, ranks=1):
    data.set_ranks(rank=rank, num_replicas=ranks)
    return [row for batch in data.train_dataloader() for row in batch["draws"].tolist()]


def test_global_draws_differ_by_rank_and_are_the_same_after_a_resume():
    def make(**arguments):
        return own(lambda *_: {"image": IMAGE, "draws": np.array(global_draws())}, **arguments)

    both = [draws_of(make(num_workers=1), rank, 2) for rank in range(2)]
    assert len(set(np.ravel(both))) == 16 * 3
    before, (first, resumed) = torch.get_rng_state(), (make(), make(num_workers=2))
    whole = draws_of(make())
    assert torch.equal(torch.get_rng_state(), before)
    next(iter(first.train_dataloader()))
    resumed.load_state_dict(first.state_dict())
    assert draws_of(resumed) == whole[4:]


def test_and_while_other_samples_load_during_a_request(http_server, tmp_path):  # noqa: F811
    (tmp_path / "a").write_bytes(b"a")
    http_server.delay = 0.02

    def make(path):
        def load(records, rng):
            first = global_draws()
            records.storage.read_sample(path)
            return {"image": IMAGE, "draws": np.array(first + global_draws())}

        return own(load, overlaps=True)

    assert draws_of(make(f"{http_server.serve(tmp_path)}/a")) == draws_of(make(f"{tmp_path}/a"))
    assert http_server.most_at_once > 1
