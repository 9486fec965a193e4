import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lit_data.testing import write_quadruped_data
from tests.support import run_cli

SQUARES = "tests.cli.own_family.SquareData"
TOOLS = ("check", "preview", "index", "cache", "bench")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check", "arguments are required: data"),
        ("index -c absent.yaml", "File does not exist"),
        ("bench -c broken.yaml", "line 2, column 1"),
        ("check --data Nothing", "Expected a dot import path string: Nothing"),
        ("check -c run.yaml --speed", "unrecognized arguments: --speed"),
        ("check -c run.yaml --data.size 3", "Option 'size' is not accepted"),
        ("check -c run.yaml --trainer.gpus 3", "--trainer.gpus"),
        (
            "fit -c run.yaml --data.count many",
            "key \"count\": Expected a <class 'int'>. Got value: many",
        ),
    ],
)
def test_a_wrong_argument_is_one_line(configure, tool, arguments, message):
    configure(SQUARES)
    Path("broken.yaml").write_text("data: [1,\n")
    (line,) = tool(*arguments.split(), status=2).err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("chek", "'chek' is not a command. Did you mean check?"),
        ("index -c run.yaml --data.loader.prefetch_factor 0", "`prefetch_factor` must be"),
        ("fit -c run.yaml --data.batch_size 0", "`batch_size` must be"),
        ("check -c run.yaml --split val", "This SquareData was given no val data"),
        ("check -c run.yaml --trainer.devices 0", "`trainer.devices` must be"),
        ("preview -c run.yaml --rank 1", "`rank` must be less than `world_size`"),
        ("preview -c run.yaml --out batch.doc", "--out must end in"),
        ("preview -c run.yaml --out run.yaml/batch.png", "Cannot write"),
    ],
)
def test_a_wrong_value_is_one_line(configure, arguments, message):
    configure(SQUARES)
    with pytest.raises(SystemExit) as stop:
        run_cli(*arguments.split())
    assert stop.value.code.startswith(f"lit-data: {message}")
    assert "\n" not in stop.value.code


def test_a_wrong_value_in_a_list_of_sources_is_one_line_without_their_options(configure):
    arguments = {"batch_size": 0, "loader": {"storage_options": {"key": "secret"}}}
    config = configure(
        "lit_data.MixedDataModule", sources=[{"class_path": SQUARES, "init_args": arguments}]
    )
    with pytest.raises(SystemExit, match="`batch_size` must be") as stop:
        run_cli("index", config)
    assert "\n" not in stop.value.code
    assert "secret" not in stop.value.code


def test_a_tool_takes_fits_flags_without_importing_the_model(configure, tool):
    model = ("--model", "absent.Model", "--model.width", 8, "--optimizer.lr=1")
    flags = ("--seed_everything=1", "--trainer.devices=2", "--data.count=8", "--workers=0")
    assert "on 2 GPUs: 2\n" in tool("check", configure(SQUARES), *model, *flags).out


def test_an_empty_trainer_section_means_its_defaults(configure, tool):
    configure(SQUARES)
    Path("empty.yaml").write_text(f"data: {SQUARES}\ntrainer:\n")
    assert "square-" in tool("preview", "-c", "empty.yaml", "--step=0").out
    flags = ("--trainer.devices=2", "--workers=0")
    assert "on 2 GPUs: 5\n" in tool("check", "-c", "empty.yaml", *flags).out


@pytest.mark.parametrize("command", ["fit", "check"])
def test_null_unsets_one_field_of_a_group(configure, tool, command):
    given = {"steps_per_epoch": 5, "cache_dir": "elsewhere", "prefetch_factor": 7}
    nulls = ("--data.loader.steps_per_epoch=null", "--data.loader.cache_dir", "null")
    printed = tool(command, configure(SQUARES, loader=given), *nulls, "--print_config").out
    loader = yaml.safe_load(printed)["data"]["init_args"]["loader"]
    assert [loader[name] for name in given] == [None, None, 7]


def test_a_quadruped_root_without_training_data_says_what_it_has(configure):
    write_quadruped_data("drawn", sequences=1, frames=2, few_shot_images=1, size=16)
    category = next(Path("drawn").rglob("val")).parent
    (category / "train").rename("moved")
    with pytest.raises(SystemExit, match="no train data, only val and test data"):
        run_cli("preview", configure("QuadrupedDataModule", root=category))


@pytest.mark.parametrize("name", TOOLS)
def test_each_tool_has_a_short_help(tool, name):
    assert f"\n  {name} " in tool("--help").out
    printed = tool(name, "--help").out
    assert printed.startswith(f"usage: lit-data {name}")
    assert len(printed.splitlines()) < 100


def test_help_and_cache_import_neither_torch_nor_lightning():
    script = (
        "import sys; from lit_data.cli.main import main; main(['--help']); main(['cache']); "
        "assert not {'torch', 'lightning'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
