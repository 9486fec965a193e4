"""The benchmark commands run, and compare like with like. No test here is about speed."""

import subprocess
import sys
from importlib.util import find_spec

import fsspec
import numpy as np
import pytest
import torch
from PIL import Image

import benchmarks.__main__ as jobs_command
import benchmarks.scaling.__main__ as scaling_command
from benchmarks import device, features, large_photos, sources, versions
from benchmarks.clusters import __main__ as clusters_command
from benchmarks.job import repeated
from benchmarks.scaling.data import FAMILIES
from benchmarks.scaling.plans import TRAINING_PLANS
from lit_data import LoaderOptions
from lit_data.testing.scenes import draw_scene

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")

JOBS = jobs_command.all_jobs()
# Masks and ids, which the baselines give as floats.
EXACT_TYPES = dict.fromkeys(("mask_valid", "masks", "subject_masks"), torch.bool)
EXACT_TYPES["segmentation"] = torch.int32
ONE_SHORT_TURN = ["--rounds=1", "--seconds=0", "--workers=1", "--batch-size=2"]
ANOTHER_VERSION = """
import pathlib, torch
LoaderOptions = dict
class TarCaptionDataModule:
    def __init__(self, manifest, batch_size, num_workers, loader):
        pathlib.Path({!r}).write_text(str(batch_size))
    def train_dataloader(self):
        return [{{"image": torch.zeros(2)}}]
"""


@pytest.fixture
def photo(tmp_path, monkeypatch):
    """One drawn photo, which the jobs repeat only a few times."""
    for name, module in list(sys.modules.items()):
        if name.startswith("benchmarks.jobs.") and getattr(module, "repeated", None) is repeated:
            monkeypatch.setattr(module, "repeated", lambda photos, count=0: photos * 4)
    monkeypatch.setattr("benchmarks.jobs.tar_captions.VIDEO_SIZE", (128, 72))
    monkeypatch.setattr("benchmarks.measure._WARM_UP_BATCHES", 1)
    monkeypatch.setattr("benchmarks.measure._MEMORY_READINGS", 1)
    path = tmp_path / "photos" / "photo.jpg"
    path.parent.mkdir()
    Image.fromarray(draw_scene(np.random.default_rng(0), (240, 320)).image).save(path)
    return path


def tables_in(output):
    """Return each Markdown table's rows by their columns' titles."""
    tables = []
    for block in output.split("\n\n"):
        lines = [line.strip("|").split("|") for line in block.splitlines() if line.startswith("|")]
        cells = [[cell.strip() for cell in line] for line in lines]
        tables += [[dict(zip(cells[0], row, strict=True)) for row in cells[2:]]] if cells else []
    return tables


@pytest.mark.parametrize("name", JOBS)
def test_the_baseline_gives_what_our_loader_gives(name, photo, tmp_path):
    if "video" in name and not find_spec("decord"):
        pytest.skip("the baseline needs decord")
    job = JOBS[name]([photo], tmp_path)
    job.decode(0)
    plain = next(iter(job.plain(batch_size=2, num_workers=0)))
    ours = next(iter(job.ours(batch_size=2, cache_dir=tmp_path / "cache")))

    assert "image" in plain
    for field, values in plain.items():
        if isinstance(values, torch.Tensor):
            assert ours[field].shape == values.shape, field
            assert ours[field].dtype == EXACT_TYPES.get(field, values.dtype), field
        else:
            assert len(values) == len(ours[field]), field


@pytest.mark.slow
def test_the_jobs_command_prints_a_row_for_each_loader(photo, capsys):
    jobs_command.main([str(photo.parent), "--jobs", "tar-image", *ONE_SHORT_TURN])
    output = capsys.readouterr().out
    (rows,) = tables_in(output)
    assert f"torch {torch.__version__.partition('+')[0]}" in output
    assert [row["Loader"] for row in rows] == ["plain", "float32", "uint8", "device_transforms"]
    assert all(float(row["Samples/s"]) > 0 and float(row["Worker MB"]) > 0 for row in rows)


@pytest.mark.slow
def test_against_runs_that_commits_package(photo, tmp_path, capsys, monkeypatch):
    other = tmp_path / "repository/lit_data"
    other.mkdir(parents=True)
    (other / "__init__.py").write_text(ANOTHER_VERSION.format(str(tmp_path / "ran")))
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Another"]):
        subprocess.run(["git", *command], cwd=other.parent, check=True)
    (other / "__init__.py").write_text("raise SystemExit('This was never committed.')")
    monkeypatch.setattr(versions, "_REPOSITORY", other.parent)

    command = [str(photo.parent), "--jobs=tar-image", "--ways=device_transforms", *ONE_SHORT_TURN]
    jobs_command.main([*command, "--against=HEAD"])
    ((theirs, ours),) = tables_in(capsys.readouterr().out)
    assert (theirs["Loader"], ours["Loader"]) == (
        versions.commit_named("HEAD"),
        "device_transforms",
    )
    assert (tmp_path / "ran").read_text() == "2"
    assert float(ours["Ratio to the first row"].split()[0]) >= 0

    with pytest.raises(SystemExit):
        jobs_command.main([*command, "--against=--output=x"])
    assert "git finds no commit --output=x" in capsys.readouterr().err


@pytest.mark.slow
def test_the_device_command_shows_the_work_moving_there(photo, capsys):
    device.main([str(photo.parent), "--jobs=text-to-image", "--batches=2", "--batch-size=2"])
    (rows,) = tables_in(capsys.readouterr().out)
    assert [row["Loader"] for row in rows] == ["float32", "uint8", "device_transforms"]
    sent, calls = ([float(row[column]) for row in rows] for column in ("Sent MB", "Calls"))
    assert sent[0] > sent[1] > sent[2] > 0
    assert 0 == calls[0] < calls[1] < calls[2]


def test_a_folder_without_photos_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        jobs_command.main([str(tmp_path)])
    assert f"{tmp_path} holds no JPEG files" in capsys.readouterr().err


@pytest.mark.parametrize("name", FAMILIES)
def test_scaling_data_has_the_records_that_were_asked_for(name, tmp_path):
    options = LoaderOptions(on_error="raise")
    data = FAMILIES[name].write(tmp_path, 100).module(batch_size=2, loader=options)
    assert data.summary()["train"].records == 100
    assert len(next(iter(data.train_dataloader()))["image"]) == 2


@pytest.mark.slow
def test_the_scaling_command_prints_its_three_tables(capsys):
    sizes = ["--families", "quadruped", "--records=8", "--batches=10", "--ranks=16"]
    scaling_command.main([*sizes, *ONE_SHORT_TURN])
    records, batches, ranks = tables_in(capsys.readouterr().out)
    assert [row["Records"] for row in records] == ["8", "80"]
    assert [row["Family"] for row in batches] == ["quadruped"]
    assert [row["Plan"] for row in ranks] == [*TRAINING_PLANS, "evaluation"]
    assert {row["Repeated"] for row in ranks} == {"0"}


@pytest.mark.slow
def test_the_sources_command_compares_each_with_the_tar_image_job(photo, capsys, monkeypatch):
    monkeypatch.setattr(sources, "ROWS", 20)
    sources.main([str(photo.parent), *ONE_SHORT_TURN])
    (rows,) = tables_in(capsys.readouterr().out)
    assert [row["Source"] for row in rows][:3] == ["tar image", "WebDataset", "Parquet"]
    assert all(float(row["Samples/s"]) > 0 for row in rows)


@pytest.mark.slow
def test_the_features_command_compares_latents_with_images(photo, capsys, monkeypatch):
    monkeypatch.setattr(features, "ROWS", 20)
    features.main([str(photo.parent), *ONE_SHORT_TURN, "--samples", "30"])
    rates, (grown,) = tables_in(capsys.readouterr().out)
    assert [row["Batches of"] for row in rates] == ["images", "latents", "both"]
    assert all(float(row["Samples/s"]) > 0 for row in (*rates, grown))


@pytest.mark.slow
def test_the_large_photos_command_compares_pixels(photo, capsys, monkeypatch):
    monkeypatch.setattr(large_photos, "_MOSAICS", 1)
    monkeypatch.setattr(large_photos, "_COMPARED_BATCHES", 1)
    monkeypatch.delitem(large_photos.JOBS, "tar-image")
    large_photos.main([str(photo.parent), *ONE_SHORT_TURN])
    ((row,),) = tables_in(capsys.readouterr().out)
    assert float(row["Levels off"].split("/")[1]) > 0


@pytest.mark.slow
def test_the_clusters_command_prints_its_four_tables(photo, capsys, monkeypatch):
    monkeypatch.setattr(clusters_command.reading, "NODES", [3])
    monkeypatch.setattr(clusters_command.reading, "TARS", 6)
    monkeypatch.setattr(clusters_command.plans, "STEPS", 3)
    fsspec.get_filesystem_class("http")  # Else each of its forks would import that.
    sizes = ["--rows=24", "--tables=8", "--tars=50", "--batch-sizes=2", "--latency=0.001"]
    clusters_command.main([str(photo.parent), *sizes, "--rounds=1", "--seconds=0.01"])
    rates, traffic, setups, plans = tables_in(capsys.readouterr().out)
    assert [row["Source"] for row in rates] == [
        "Tar captions",
        "WebDataset",
        "Loose files",
        "JSONL",
    ]
    assert all(float(row["Batch 2"]) > 0 for row in rates)
    assert all(0.5 < float(row["3 nodes"]) < 1.1 for row in traffic)
    assert [row["Tables"] for row in setups] == ["2", "4", "8"]
    assert all(float(row["Peak MB"]) >= 0 for row in plans)
