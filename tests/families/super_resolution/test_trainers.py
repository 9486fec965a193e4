"""What Infinity's and VARestorer's training code has and reads."""

import pytest

from lit_data import LitDataError, SuperResolutionDataModule
from tests.families.super_resolution.support import SMALL, column, from_lines, line

EMPTY = [
    line(long_caption="", text="", long_caption_type="InternVL", h_div_w=1.5),
    line(long_caption=" "),
    line(long_caption=..., text=None),
    line(long_caption=float("nan")),
]


def test_super_resolution_trains_on_empty_captions_and_text_to_image_does_not(tmp_path):
    data = from_lines(tmp_path, EMPTY, kind=SuperResolutionDataModule)
    batches = list(data.train_dataloader())
    assert column(batches, "caption") == [""] * 4
    assert sorted(batch["bucket"] for batch in batches) == [1, 1, 1, 1.5]
    assert not data.skipped
    with pytest.raises(LitDataError, match="no caption"):
        from_lines(tmp_path, EMPTY).setup()


def test_the_two_modules_do_not_share_what_they_find_of_one_file(tmp_path):
    text_to_image = from_lines(tmp_path, [line(), *EMPTY, line(long_caption=..., txet="A")])
    assert "no caption: 5" in text_to_image.summary()["train"].notes["bad lines"]
    path = tmp_path / "meta.jsonl"
    data = SuperResolutionDataModule(path, val_meta_folder=path, resolution=SMALL, batch_size=1)
    assert column(data.val_dataloader(), "caption") == ["long", "", "", "", ""]
    assert data.skipped == {"no caption": 1}


@pytest.mark.parametrize("filters", [None, [("h_div_w", ">", 0)]])
def test_the_datasets_buckets_are_those_in_use(tmp_path, filters):
    data = from_lines(tmp_path, [line(), line(h_div_w=0.67), line()], filters=filters)
    dataset = data.original_loader().dataset
    assert list(dataset.h_div_w_template2generator.keys()) == ["1.0", "0.666"]
    assert dataset.total_samples() == 3
