import json
from pathlib import Path

import pytest

from lit_data.cli.check.worker import tasks_for
from lit_data.testing import write_subject_data, write_super_resolution_data, write_tar_caption_data
from tests.cli.own_family import SquareData
from tests.support import run_cli

SQUARES = "tests.cli.own_family.SquareData"


@pytest.fixture
def check(tool):
    def run(*arguments, status=1):
        result = json.loads(tool("check", "--json", "--workers=0", *arguments, status=status).out)
        assert result["ok"] == (status == 0)
        return result["splits"]

    return run


def test_sound_data_passes_with_the_steps_of_the_trainers_gpus(configure, check, tool):
    config = configure(SQUARES, {"devices": [0, 3], "num_nodes": 2}, count=100)
    (report,) = check(config, status=0).values()
    assert (report["records"], report["steps"]) == (100, {"4": 12})
    printed = tool("check", config, "--workers=0", "--world_size", 1, 64, status=1).out
    assert f"on 1 GPU: {len(SquareData(100).train_dataloader())}\n" in printed
    assert "50 batches, too few for 64 ranks" in printed


def test_workers_count_every_bad_sample_and_name_a_few(configure, check):
    bad = list(range(0, 200, 4))
    config = configure(SQUARES, count=200, bad=bad)
    report = check(config, "--workers=2", "--examples=2", "--out=bad.jsonl")["train"]
    examples = ["square-0: 0.png: spoilt", "square-4: 4.png: spoilt"]
    assert report["faults"] == {"spoilt": {"count": 50, "examples": examples}}
    assert "25.0% of the records are bad" in report["errors"]["examples"][0]
    rows = map(json.loads, Path("bad.jsonl").read_text().splitlines())
    assert [row["sample_id"] for row in rows] == [f"square-{n}" for n in bad]


@pytest.mark.parametrize("wide_from", [5, 32], ids=["within a task", "between tasks"])
def test_samples_that_could_not_share_a_batch_are_errors(configure, check, wide_from):
    config = configure(SQUARES, count=40, wide_from=wide_from)
    assert "must be the same throughout a batch" in check(config)["train"]["errors"]["examples"][0]
    check(config, "--data.batch_size=1", status=0)


def test_bad_lines_and_images_are_named_with_file_and_line(configure, check):
    files = write_super_resolution_data("drawn", images=24, val_images=3, resolution="0.06M")
    lines = min(files.meta_folder.iterdir())
    first, _, *rest = lines.read_text().splitlines()
    lines.write_text("\n".join([first, "{", *rest]))
    image = files.image_root / json.loads(first)["image_path"]
    image.write_bytes(image.read_bytes()[:900])
    paths = {"meta_folder": files.meta_folder, "image_root": files.image_root}
    config = configure("TextToImageDataModule", resolution="0.06M", **paths)
    report = check(config, "--data.loader.on_error=raise")["train"]
    cases = sorted(case for found in report["faults"].values() for case in found["examples"])
    assert len(cases) == 2
    assert f"{lines.name}:2: " in cases[0]
    assert cases[1].startswith(f"{lines.name}:1: {image.absolute()}: damaged image")
    assert sum(report["groups"].values()) == report["records"] == 24
    assert "`on_error` is raise" in report["errors"]["examples"][0]


def test_a_mixture_tells_faults_from_filters_and_reads_all_streamed_shards(configure, check):
    subjects = write_subject_data("subjects", shards=3, accepted=4, rejected=2)
    cut = max(subjects.shards.glob("*.tar"))
    cut.write_bytes(cut.read_bytes()[:700])
    tars = write_tar_caption_data("tars", videos=1, val_videos=1, video_frames=2)
    table = tars.root / tars.manifest.read_text().splitlines()[-1].split("\t")[0]
    with table.open("a") as file:
        file.write("too\tfew\n")
    lost = min(path for path in tars.root.rglob("*.tar") if path.stem[:-1] == table.stem[:-1])
    lost.unlink()

    streamed = {"shards": str(subjects.shards), "streaming": True, "loader": {"steps_per_epoch": 2}}
    sources = {
        "subjects": ("SubjectPromptDataModule", streamed | {"subject_size": 8}),
        "tars": ("TarCaptionDataModule", {"manifest": str(tars.manifest)}),
    }
    sources = {
        name: {"class_path": kind, "init_args": arguments | {"image_size": 64, "batch_size": 2}}
        for name, (kind, arguments) in sources.items()
    }
    report = check(configure("lit_data.MixedDataModule", sources=sources))["train"]
    assert report["groups"]["subjects"] == 8
    assert sum(report["left_out"].values()) == 4
    assert cut.name in report["faults"]["subjects: cut shards"]["examples"][0]
    misfits = report["faults"]["tars: rows with too many or too few cells"]
    assert misfits["count"] == 1
    assert f"{table.name}, line 10" in misfits["examples"][0]
    assert report["errors"]["count"] == 8
    assert lost.name in report["errors"]["examples"][0]


def test_a_bug_in_a_transform_keeps_its_traceback_and_names_the_sample(configure):
    buggy = "tests.cli.own_family.buggy"
    config = configure("SyntheticCaptionDataModule", num_samples=72, transform=buggy)
    with pytest.raises(KeyError, match="The sample is 'synthetic:0'"):
        run_cli("check", config, "--workers=0")


def test_tasks_are_made_lazily_and_keep_to_the_order_of_the_files():
    groups = {"even": range(0, 10**12, 2), "odd": range(1, 10**12, 2)}
    tasks = tasks_for(groups, dict.fromkeys(groups, 2))
    assert [next(tasks).records[0] for _ in range(4)] == [0, 1, 64, 65]
