"""A URL's user part and query values stay where the user gave them."""

import json
import stat

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lit_data import (
    CaptionedDataModule,
    LitDataError,
    LoaderOptions,
    RegionDistillDataModule,
    SubjectPromptDataModule,
    SuperResolutionDataModule,
    TarCaptionDataModule,
    TinyAutoencoder,
)
from lit_data.credentials import PublicNames, bare_url, without_secrets
from lit_data.testing import write_subject_data
from tests.contract.training import Probe
from tests.features.support import write
from tests.inputs.families import write_files
from tests.sources.support import ids_of
from tests.support import encode, noise, quiet_trainer, run_cli
from tests.tars import tar_bytes

IMAGES = {f"{n}.png": encode(noise(32, 32, n)) for n in range(24)} | {"bad.png": b"no image"}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        *(
            (f"https://h/a.tar?{name}=hush", f"https://h/a.tar?{name}=***")
            for name in ("key", "api-key", "x.y[0]")
        ),
        ("https://h/a?jwt=a.b-c&code=a:b/c+d==&x=it's", "https://h/a?jwt=***&code=***&x=***"),
        ("https://h/a.tar?hush", "https://h/a.tar?***"),
        ("https://h/a.tar?aHVzaA==", "https://h/a.tar?***"),
        (
            "Cannot open https://me:hush@h/a?k=hush: gone.",
            "Cannot open https://***@h/a?k=***: gone.",
        ),
        ("['https://hush@h:80/a', 'ftp://me:p@ss@h/b']", "['https://***@h:80/a', 'ftp://***@h/b']"),
        ("s3://AKIA:hu/sh@bucket/a", "s3://***@bucket/a"),
        ("zip://a.png::s3://me:hush@b/a.zip", "zip://a.png::s3://***@b/a.zip"),
        ('{"id": "a.png?k=hush", "n": 1}', '{"id": "a.png?k=***", "n": 1}'),
        ("https://h:8080/a@2x.png hf://datasets/a/b@main/c s3://b/shard-?.tar Why? me@h", None),
    ],
)
def test_every_secret_is_hidden_and_nothing_else(text, shown):
    assert without_secrets(text) == without_secrets(shown or text) == (shown or text)


def test_a_bare_url_keeps_its_port_and_path():
    assert bare_url("https://me:hush@h:80/a@2x.png?key=a/b") == "https://h:80/a@2x.png"


@pytest.mark.parametrize(
    "pattern",
    [
        "https://me:{secret}@h/{n}.png",
        "https://h/{n}.png?t={secret}{n}",
        "https://h/get?id={n}&anything={secret}",
        "https://h/get?t={secret}-{n}&file={n}.png",
        "https://h/get?key={n}&jwt={secret}-{n}",
        "https://h/get?key=img{n}.png&w={odd}",
        "https://h/get?author={half}&n={odd}&auth={secret}",
        "https://h/get?id=photo_0000{n}&ts={secret[0]}{n}&sign={secret}{n}",
        "https://me:my {secret}@h/{n}.png",
    ],
)
def test_public_names_are_distinct_and_outlast_new_credentials_and_rows(pattern):
    def names(secret, count):
        urls = [pattern.format(n=n, odd=n % 2, half=n // 2, secret=secret) for n in range(count)]
        return list(map(PublicNames(urls), urls))

    assert len(set(names("hush-hush", 30))) == 30
    assert names("hush-hush", 30) == names("another-one", 40)[:30]
    assert "hush" not in str(names("hush-hush", 30))


def test_a_token_for_each_row_of_one_file_never_names_it():
    urls = [f"https://h/a.png?token={n}" for n in range(20)]
    assert set(map(PublicNames(urls), urls)) == {"https://h/a.png"}


def test_a_secret_may_have_a_space(http_server, tmp_path):
    url = f"{http_server.serve(tmp_path)}/a.tar?auth=Bearer hush".replace("//", "//me:my hush@")
    data = CaptionedDataModule(url)
    with pytest.raises(LitDataError, match="no such file") as caught:
        data.setup("fit")
    assert "hush" not in repr([caught.value, data.hparams])
    assert http_server.passwords == {"my hush"}


def files_with_secrets(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if b"hush" in path.read_bytes() or "hush" in path.name]


def write_data(folder):
    rows = [f"a.tar\t{name}\ta" for name in IMAGES]
    lines = [json.dumps({"image_path": name, "text": "a"}) for name in IMAGES]
    images = [{"id": n, "file_name": name} for n, name in enumerate(IMAGES)]
    tables = {
        "a.tar": tar_bytes(IMAGES | {name.replace("png", "txt"): b"a" for name in IMAGES}),
        "a.tsv": "\n".join(["tar\tfile\tcaption", *rows, "a.tar\t\ta", "1\t2\t3\t4\t5"]),
        "a.csv": "\n".join(["file,text", *(f"{name},a" for name in IMAGES), ",a"]),
        "a.jsonl": "\n".join([*lines, "{"]),
        "coco.json": json.dumps({"images": images}),
    }
    write_files(folder, IMAGES | tables)
    shard = next(iter(write_subject_data(folder / "s", shards=1, accepted=2).shards.glob("*.tar")))
    shard.rename(folder / "subjects.tar")


SMALL = {"image_size": 16, "batch_size": 2}
FAMILIES = {
    "a.tar": lambda url, _, **o: CaptionedDataModule(url, **SMALL, **o),
    "a.csv": lambda url, _, **o: CaptionedDataModule(url, **SMALL, **o),
    "a.tsv": lambda url, _, **o: TarCaptionDataModule(url, **SMALL, **o),
    "a.jsonl": lambda url, root, **o: SuperResolutionDataModule(
        url, image_root=root, resolution={1: (16, 16)}, **o
    ),
    "coco.json": lambda url, root, **o: RegionDistillDataModule(
        url, root, crop_size=16, **SMALL, **o
    ),
    "subjects.tar": lambda url, _, **o: SubjectPromptDataModule(
        url, image_size=64, batch_size=1, **o
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_that_is_written_or_printed_holds_an_arguments_secret(
    name, http_server, tmp_path, caplog, capsys, recwarn
):
    write_data(tmp_path / "data")
    root, out = http_server.serve(tmp_path / "data").replace("//", "//hush:hush@"), tmp_path / "out"
    url = f"{root}/{name}" + "?auth=hush" * (name != "a.tsv")
    loader = LoaderOptions(cache_dir=out / "cache", index_dir=out / "indexes", max_bad_fraction=1)
    data, trainer = FAMILIES[name](url, root, loader=loader), quiet_trainer(max_epochs=1)
    trainer.fit(model := Probe(), data)
    trainer.save_checkpoint(out / "last.ckpt")
    write(data, out / "store")
    warned = [str(each.message) for each in recwarn]
    assert "hush" not in repr(
        [caplog.text, capsys.readouterr(), warned, data.summary(), model.trained]
    )
    assert not files_with_secrets(out)
    assert list((out / "indexes").glob("*.index"))
    with pytest.raises(LitDataError, match="Pass it again"):
        type(data).load_from_checkpoint(out / "last.ckpt")


def table_of_urls(server, folder, secret, pattern="{root}/{name}?key={secret}"):
    write_files(folder / "data", IMAGES)
    root = (
        server.serve(folder / "data")
        if not (folder / "root").exists()
        else (folder / "root").read_text()
    )
    (folder / "root").write_text(root)
    urls = [pattern.format(root=root, name=name, secret=secret) for name in IMAGES]
    (folder / "a.csv").write_text("\n".join(["file,text", *(f"{url},a" for url in urls)]))
    return folder / "a.csv"


def test_a_tables_credentials_stay_out_of_ids_plots_and_stores(http_server, tmp_path, caplog):
    out = tmp_path / "out"
    loader = LoaderOptions(cache_dir=out / "cache", index_dir=out / "indexes")

    def make(secret, **arguments):
        table = table_of_urls(http_server, tmp_path, secret)
        return CaptionedDataModule(
            table, val_fraction=0.3, keep=["file"], loader=loader, **SMALL, **arguments
        )

    data = make("hush")
    write(data, tmp_path / "store", ["train", "val"])
    figure = data.preview()
    texts = [text.get_text() for text in figure.findobj(lambda each: hasattr(each, "get_text"))]
    assert "hush" not in repr([ids_of(data), texts, caplog.text])
    assert not files_with_secrets(tmp_path / "store")
    holders = files_with_secrets(out)
    assert {path.parent.parent.name for path in holders} == {"out", "cache"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}

    splits, state = (ids_of(data), ids_of(data, "val")), data.state_dict()
    rotated = make("rotated", features=tmp_path / "store")
    assert (ids_of(rotated), ids_of(rotated, "val")) == splits
    rotated.load_state_dict(state)
    assert all("latents" in batch for batch in rotated.train_dataloader())
    assert http_server.targets[-1].endswith("?key=rotated")


def test_an_object_store_gets_no_index_that_holds_credentials(http_server, s3_server, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty/readme").write_text("indexes")
    table, shared = (
        table_of_urls(http_server, tmp_path, "hush"),
        s3_server.serve(tmp_path / "empty"),
    )
    for node in "ab":
        options = {"index_dir": shared, "storage_options": s3_server.storage_options}
        data = CaptionedDataModule(
            table, loader=LoaderOptions(cache_dir=tmp_path / node, **options)
        )
        assert len(ids_of(data)) == 24
    filesystem, inner = data.storage.filesystem(shared)
    published = filesystem.cat(filesystem.find(inner))
    assert any("rows" in name for name in published)
    assert not any(b"hush" in content for content in published.values())


def test_a_manifests_signed_tars_have_public_names(http_server, tmp_path):
    write_data(tmp_path)
    url = f"{http_server.serve(tmp_path)}/a.tar"
    (tmp_path / "b.tsv").write_text(f"tar\tfile\tcaption\n{url}?key=hush\t0.png\ta")
    for module in (TarCaptionDataModule, CaptionedDataModule):
        assert module(tmp_path / "b.tsv", batch_size=1).batch_at(0)["sample_id"] == [f"{url}:0.png"]


@pytest.fixture
def flags(http_server, tmp_path):
    write_data(tmp_path / "data")
    return {
        "data": f"--data.data={http_server.serve(tmp_path / 'data')}/a.tar?key=hush",
        "options": '--data.loader.storage_options={"headers": {"Token": "hush"}, "ssl": false}',
        "rest": [
            "--data=CaptionedDataModule",
            "--data.image_size=16",
            "--trainer.max_steps=1",
            f"--trainer.default_root_dir={tmp_path}/out",
        ],
    }


def test_the_saved_config_has_no_secrets_and_asks_for_them_again(flags, tmp_path, capsys):
    run_cli("fit", *flags["rest"], flags["data"], flags["options"])
    with pytest.raises(SystemExit):
        run_cli("fit", *flags["rest"], flags["data"], flags["options"], "--print_config")
    assert "hush" not in repr(capsys.readouterr())
    assert not files_with_secrets(tmp_path / "out")
    (config,) = (tmp_path / "out").rglob("config.yaml")
    saved = yaml.safe_load(config.read_text())["data"]["init_args"]["loader"]["storage_options"]
    assert saved == {"headers": {"Token": "<not saved>"}, "ssl": False}
    for command in ("fit", "check"):
        with pytest.raises(SystemExit, match=r"does not hold.*--data\.data"):
            run_cli(command, "--config", config, flags["options"])
        with pytest.raises(SystemExit, match=r"does not hold.*--data\.loader"):
            run_cli(command, "--config", config, flags["data"])
    run_cli("fit", "--config", config, flags["data"], flags["options"])
    assert len(list((tmp_path / "out").rglob("*.ckpt"))) == 2


def test_nor_has_that_of_a_users_own_cli(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    LightningCLI(TinyAutoencoder, args=["fit", *flags["rest"], flags["data"], flags["options"]])
    assert list((tmp_path / "out").rglob("config.yaml"))
    assert not files_with_secrets(tmp_path / "out")
    assert "hush" not in repr(torch.load(next((tmp_path / "out").rglob("*.ckpt"))))
