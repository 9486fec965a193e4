"""`LoaderOptions(device_transforms=True)`, as users meet it."""

import gc
import weakref
from functools import partial
from itertools import islice, product

import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule

from lit_data import (
    BatchLayout,
    CaptionedDataModule,
    Field,
    LitDataError,
    LoaderOptions,
    MixedDataModule,
    Normalization,
    SuperResolutionDataModule,
)
from lit_data.testing import (
    write_captioned_data,
    write_edit_data,
    write_region_data,
    write_tar_caption_data,
)
from lit_data.views.device_jobs import PackedArrays
from lit_data.views.on_device import render
from tests.contract.ranks import fork_server, on_ranks
from tests.contract.training import check_resumes, fit, scenarios
from tests.contract.two_ranks import DDP
from tests.families.quadruped import support as quadruped
from tests.families.region.support import make_region
from tests.families.super_resolution import support as aspect
from tests.families.tar_captions import support as tar_captions
from tests.strategies.support import Idle, Recorder
from tests.support import assert_same_pixels, digest, digests, encode, noise, quiet_trainer, turning
from tests.toy import ToyData

pytestmark = pytest.mark.filterwarnings("ignore:A (step|batch) needs", "ignore::DeprecationWarning")
ON_DEVICE = LoaderOptions(device_transforms=True)


@pytest.fixture(scope="module")
def makers(tmp_path_factory, example_of):
    root = tmp_path_factory.mktemp("data")
    region, lines = write_region_data(root / "region", images=19), aspect.write(root / "lines")
    tars = write_tar_caption_data(root / "tars", tars=1, videos=4, video_frames=4, image_size=32)
    quadruped.write_small(root / "animals")
    animals = partial(quadruped.make, root / "animals", flip=True, color_jitter=(0.5, 0.3, 0.1))
    pairs = partial(aspect.make_super_resolution, lines)
    for folder in ("high", "low"):
        (root / folder).mkdir()
    for n in range(8):
        (root / f"high/{n}.png").write_bytes(encode(noise(81 + 2 * n, 90, n)))
        (root / f"low/{n}.png").write_bytes(encode(noise(40 + n, 45, n)))
    stored = partial(
        SuperResolutionDataModule,
        root / "high",
        low_quality_root=root / "low",
        resolution={1: (32, 32)},
    )
    captioned = write_captioned_data(root / "captioned", videos=0).parquet
    edits = write_edit_data(root / "edits", images=24).folder
    for name in ("source/000000000.jpg", "mask/000000004.png"):
        (edits.parent / name).unlink()
    fields = {
        "control": Field("../source/{stem}.jpg", optional=True),
        "mask": Field("../mask/{stem}.png", "mask", optional=True),
        "ids": Field("../ids/{stem}.png", "ids"),
        "style": Field("{stem}.jpg", "reference", 16),
    }
    return {
        "grid": partial(make_region, region, teacher="sd_dino", neighbors=region.neighbors),
        "proposal": partial(make_region, region, mode="proposal"),
        "region_clip": partial(make_region, region, mode="region_clip"),
        "caption": partial(make_region, region, mode="caption"),
        "text-to-image": partial(aspect.make_text_to_image, lines, crop="random", flip=True),
        "stretched": partial(aspect.make_text_to_image, lines, crop="none"),
        "super-resolution": pairs,
        "patches": partial(pairs, crop="patch"),
        "stored pairs": partial(stored, crop="random"),
        "small pairs": partial(stored, crop="patch", enlarge=False),
        "tar-images": partial(tar_captions.make, tars.manifest, val_manifest=tars.val_manifest),
        "edits": partial(tar_captions.make, tars.edits, edit=True),
        "captioned": partial(
            CaptionedDataModule, captioned, image_size=32, crop="random", flip=True
        ),
        "fields": partial(CaptionedDataModule, edits, fields=fields, image_size=32, flip=True),
        "sequence": partial(animals, mode="sequence", num_frames=2, **quadruped.EVERY_MAP),
        "single": partial(animals, mode="image", categories=["horse", "cow"], background=True),
        "clips": partial(tar_captions.make, tars.videos, clip="2:8"),
        "latents": partial(aspect.make_text_to_image, lines, latents=lines.latents),
        "subject": example_of("subject").build,
        "own": ToyData,
    }


COVERED = ["grid", "proposal", "region_clip", "text-to-image", "stretched", "super-resolution"]
COVERED += ["patches", "tar-images", "edits", "captioned", "sequence", "single"]
COVERED += ["caption", "stored pairs", "small pairs", "fields"]
ONE_OF_EACH_FAMILY = ["grid", "super-resolution", "edits", "sequence"]


def assert_same_batch(data, ours, theirs):
    assert list(ours) == list(theirs)
    layout = data.layout.for_fields(theirs)
    for name in theirs:
        if name in layout.pixels:
            assert ours[name].dtype == theirs[name].dtype
            assert ours[name].is_contiguous()
            most = 12 if name == "low_quality" else 2  # A JPEG coefficient may tip.
            assert_same_pixels(*(layout.to_levels(b, name) for b in (ours, theirs)), most=most)
            assert torch.equal((ours[name] == 0).all(-1), (theirs[name] == 0).all(-1))
        else:
            assert digest(ours[name]) == digest(theirs[name]), name


@pytest.mark.parametrize("name", COVERED)
def test_batches_are_those_of_the_default(makers, name):
    num_workers = int(name in ONE_OF_EACH_FAMILY)
    data, plain = makers[name](loader=ON_DEVICE, num_workers=num_workers), makers[name]()
    pairs = list(islice(zip(data.train_dataloader(), plain.train_dataloader(), strict=True), 3))
    if data.dataset("val"):
        pairs += zip(data.val_dataloader(), plain.val_dataloader(), strict=True)
    for sent, expected in pairs:
        assert not torch.is_tensor(sent["image"])
        assert sent["image"].shape == expected["image"].shape
        assert_same_batch(data, data.to_float(sent), expected)
    assert_same_batch(data, data.batch_at(1), plain.batch_at(1))


@pytest.mark.parametrize("name", ["clips", "latents", "subject", "own"])
def test_what_is_not_covered_is_as_without_it_even_with_a_transform(makers, name):
    def marked(sample, rng):
        return sample | {"mark": rng.random()}

    data, plain = (makers[name](transform=marked, loader=o) for o in (ON_DEVICE, LoaderOptions()))
    assert digest(next(iter(data.train_dataloader()))) == digest(plain.batch_at())


class Model(Idle, LightningModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert torch.is_tensor(batch["image"])
        return batch

    def forward(self, batch):
        self.got = batch
        return self.layer.weight.sum()

    def predict_step(self, batch):
        return batch


@pytest.mark.filterwarnings("ignore:.*overridden `on_after_batch_transfer`", "ignore:.*16-mixed")
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *product(ONE_OF_EACH_FAMILY, ["bf16-mixed", "bf16-true"]),
        *zip(ONE_OF_EACH_FAMILY, ["32-true", "16-mixed", "16-true", "64-true"], strict=True),
    ],
)
def test_a_trainer_renders_in_full_precision_and_then_casts(makers, name, precision):
    data, recorder = makers[name](loader=ON_DEVICE), Recorder()
    trainer = quiet_trainer(max_steps=1, precision=precision, callbacks=[recorder])
    trainer.fit(Model(), data)
    fed = [("train", recorder.trained[0]), *(("val", b) for b in recorder.evaluated[:1])]
    for split, batch in fed:
        expected = trainer.precision_plugin.convert_input(data.batch_at(split=split))
        assert digest(batch) == digest(expected)


@pytest.mark.filterwarnings("ignore:.*overridden `on_after_batch_transfer`")
def test_prediction(makers):
    data = makers["grid"](loader=ON_DEVICE)
    predicted = quiet_trainer().predict(Model(), data)
    assert digests(predicted) == digests(map(data.to_float, data.test_dataloader()))


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_fabric_and_autocast_leave_the_pixels_alone(makers, precision):
    data = makers["super-resolution"](loader=ON_DEVICE)
    fabric = Fabric(accelerator="cpu", precision=precision)
    batch = next(iter(fabric.setup_dataloaders(data.train_dataloader())))
    expected = data.batch_at()
    with fabric.autocast():
        assert digest(data.to_float(batch)) == digest(expected)
    model = fabric.setup(Model())
    model(batch)  # Fabric casts a model's inputs, and the model may render them itself.
    assert torch.equal(data.to_float(model.got)["low_quality"], expected["low_quality"])


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_every_usual_way_to_move_a_batch_moves_the_rendering(makers, name):
    data = makers[name](loader=ON_DEVICE)
    batch = next(iter(data.train_dataloader()))
    by_hand = {key: v.to("meta") if torch.is_tensor(v) else v for key, v in batch.items()}
    by_lightning = data.transfer_batch_to_device(batch, torch.device("meta"), 0)
    for moved in (by_hand, by_lightning, send_to_device(batch, "meta")):
        assert all(v.is_meta for v in data.to_float(moved).values() if torch.is_tensor(v))


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_plot_and_as_original_take_a_batch_as_it_comes(makers, name):
    def shown(batch):
        panels = data.plot(batch, max_samples=1).axes
        return [image.get_array().tobytes() for axes in panels for image in axes.images]

    data = makers[name](loader=ON_DEVICE)
    batch = next(iter(data.train_dataloader()))
    assert shown(batch) == shown(data.to_float(batch)) != []
    assert digest([*data.as_original(batch)]) == digest([*data.as_original(data.batch_at())])


@pytest.mark.filterwarnings("ignore:.*overridden `on_after_batch_transfer`")
def test_a_mixture_renders_some_sources_and_transforms_others(makers):
    def mixture(**options):
        sources = {name: makers[name]() for name in ("grid", "captioned")}
        sources["own"] = ToyData(transform=lambda sample, rng: sample | {"mark": 1})
        return MixedDataModule(sources, [1, 1, 1], **options)

    data, recorder = mixture(loader=ON_DEVICE), Recorder()
    quiet_trainer(max_steps=9, limit_val_batches=0, callbacks=[recorder]).fit(Model(), data)
    assert {batch["source"] for batch in recorder.trained} == {"grid", "captioned", "own"}
    for ours, theirs in zip(recorder.trained, mixture().train_dataloader(), strict=False):
        assert_same_batch(data, ours, theirs)
    for batch in islice(mixture(loader=ON_DEVICE).train_dataloader(), 3):
        assert data.plot(batch, max_samples=1).axes


def test_a_run_resumes_exactly_and_may_change_its_executor(makers, tmp_path):
    make = partial(makers["super-resolution"], loader=ON_DEVICE)
    trained = check_resumes(make, {"limit_val_batches": 1} | scenarios(0)["all"], tmp_path)
    fit(make(), {"max_steps": 3})[1].save_checkpoint(tmp_path / "on-device.ckpt")
    plain, trainer = fit(
        makers["super-resolution"](), {"max_steps": 5}, tmp_path / "on-device.ckpt"
    )
    assert [batch.ids for batch in plain.trained] == [batch.ids for batch in trained[3:5]]
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    assert fit(make(), {"max_steps": 7}, tmp_path / "plain.ckpt")[0].trained == trained[5:7]


def three_steps(make):
    return fit(make(), DDP | {"max_steps": 3})[0].trained


@pytest.mark.slow
def test_two_ranks_and_a_worker_that_gets_a_pickle_have_the_batches_of_one_process(makers):
    make = partial(makers["grid"], batch_size=2, loader=ON_DEVICE)
    alone = fit(make(), {"max_steps": 6})[0].trained
    assert on_ranks(three_steps, partial(make, num_workers=1)) == [alone[0::2], alone[1::2]]
    pickling = LoaderOptions(device_transforms=True, multiprocessing_context=fork_server())
    options = {"max_steps": 3, "limit_val_batches": 0}
    assert fit(make(num_workers=1, loader=pickling), options)[0].trained == alone[:3]


def test_a_damaged_jpeg_is_replaced_as_by_default_and_a_turned_one_is_upright(tmp_path):
    for number in range(6):
        content = encode(noise(60, 90, number), "JPEG", **turning(6 if number % 2 else 1))
        (tmp_path / f"{number}.jpg").write_bytes(content[:-900] if number == 2 else content)
        (tmp_path / f"{number}.txt").write_text("noise")
    make = partial(CaptionedDataModule, tmp_path, image_size=32, buckets=False, batch_size=2)
    data, plain = make(loader=ON_DEVICE), make()
    for sent, expected in zip(data.train_dataloader(), plain.train_dataloader(), strict=True):
        assert_same_batch(data, data.to_float(sent), expected)
    assert data.skipped == plain.skipped == {"damaged image": 1}


@pytest.mark.parametrize("argument", ["transform", "train_transform"])
def test_a_transform_is_an_error_that_says_what_to_do(makers, argument):
    transform = {argument: lambda sample, rng: sample}
    for data in (
        makers["captioned"](loader=ON_DEVICE, **transform),
        MixedDataModule([ToyData(), makers["captioned"](**transform)], loader=ON_DEVICE),
        MixedDataModule([ToyData(), makers["captioned"]()], loader=ON_DEVICE, **transform),
    ):
        with pytest.raises(LitDataError, match=r"CaptionedDataModule .*on_after_batch_transfer"):
            data.train_dataloader()


@pytest.mark.parametrize(
    "use",
    [
        lambda image: image.mean(),
        lambda image: image.to("cpu"),
        lambda image: image[0],
        lambda image: 2 * image - 1,
        np.asarray,
        torch.nn.Conv2d(3, 3, 1),
    ],
)
def test_using_an_image_too_early_says_what_to_do(makers, use):
    batch = next(iter(makers["captioned"](loader=ON_DEVICE).train_dataloader()))
    with pytest.raises((LitDataError, AttributeError), match=r"data\.to_float\(batch\)"):
        use(batch["image"])


def test_a_batch_that_was_taken_apart_is_an_error(makers):
    data = makers["captioned"](loader=ON_DEVICE)
    batch, again = (
        next(iter(makers["captioned"](loader=ON_DEVICE).train_dataloader())) for _ in "12"
    )
    changes = [
        {"view_data": v} for v in (None, batch["view_data"].float(), batch["view_data"][24:])
    ]
    for change in (*changes, {"style": again["image"]}):
        with pytest.raises(LitDataError, match="Keep a batch as it is"):
            data.to_float(batch | change)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_no_memory_waits_for_the_garbage_collector(makers, name, monkeypatch):
    made, add = [], PackedArrays.add
    monkeypatch.setattr(
        PackedArrays, "add", lambda self, a: made.append(weakref.ref(self)) or add(self, a)
    )
    data = makers[name](loader=ON_DEVICE)
    batches = iter(data.train_dataloader())
    gc.disable()
    try:
        batch = dict(next(batches))
        batch["view_data"] = batch["view_data"].clone()  # As a transfer does.
        made += [weakref.ref(batch["view_data"]), weakref.ref(render(batch)["image"])]
        del batch
        next(batches)
        assert not any(each() is not None for each in made)
    finally:
        gc.enable()


def test_a_datasets_load_still_gives_arrays(makers):
    data = makers["super-resolution"](loader=ON_DEVICE)
    sample = data.dataset("train").load(0, np.random.default_rng(0))
    assert sample["image"].dtype == sample["low_quality"].dtype == np.uint8
    assert sample["image"].shape[2] == sample["low_quality"].shape[2] == 3


def test_a_target_smaller_than_the_scale_is_a_bad_sample(tmp_path, executor):
    for folder, sides in (("high", [32, 32, 1]), ("low", [16, 16, 1])):
        (tmp_path / folder).mkdir()
        for number, side in enumerate(sides):
            (tmp_path / folder / f"{number}.png").write_bytes(encode(noise(side, side)))
    options = {"resolution": {1: (16, 16)}, "batch_size": 3, "loader": executor}
    data = SuperResolutionDataModule(
        tmp_path / "high", low_quality_root=tmp_path / "low", **options
    )
    data.to_float(next(iter(data.train_dataloader())))
    assert data.skipped == {"image too small": 1}


def test_an_image_that_a_subclasss_layout_leaves_out_is_stacked_as_any_array(makers, executor):
    data = makers["super-resolution"](loader=executor)
    data.layout = BatchLayout({"image": Normalization()}, shared=data.layout.shared)
    batch = data.batch_at()
    assert batch["low_quality"].dtype == torch.uint8
    assert batch["low_quality"].shape == batch["image"].movedim(1, 3).shape
