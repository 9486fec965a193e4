import pytest

import lit_data
from lit_data import LitDataError, LoaderOptions
from tests.toy import ToyData


@pytest.mark.parametrize(
    "option",
    [
        {"steps_per_epoch": 0},
        {"eval_batch_size": 1.5},
        {"on_error": "ignore"},
        {"max_bad_fraction": float("nan")},
        {"multiprocessing_context": "thread"},
        {"timeout": -1},
        {"cache_dir": "s3://bucket/cache"},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(option):
    with pytest.raises(LitDataError, match=f"`{next(iter(option))}` must be"):
        LoaderOptions(**option)


def test_an_option_that_takes_a_word_or_a_number_names_both():
    with pytest.raises(LitDataError, match="an integer of at least 1, or 'all'; got 'All'"):
        lit_data.CaptionedDataModule("photos", shard_window="All")


def test_a_misspelt_option_in_a_dictionary_is_named():
    with pytest.raises(LitDataError, match=r"LoaderOptions has no 'unit8'.* uint8"):
        ToyData(loader={"unit8": True})


def test_the_cache_folder_is_the_options_then_the_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_DATA_CACHE", str(tmp_path / "variable"))
    assert ToyData().storage.cache_dir == tmp_path / "variable"
    assert ToyData(loader=LoaderOptions(cache_dir=tmp_path)).storage.cache_dir == tmp_path


def test_the_summary_reports_groups_and_steps():
    summary = ToyData(sizes=(11, 7), loader=LoaderOptions(eval_batch_size=5)).summary()
    assert summary["train"].groups == {"bucket 0": 11, "bucket 1": 7}
    assert (summary["train"].steps, summary["val"].steps) == (8, 2)
    assert str(summary).startswith("train: 18 records, 8 steps at batch size 2\n  bucket 0: 11\n")


def test_every_exported_name_exists():
    assert [getattr(lit_data, name).__name__ for name in lit_data.__all__] == lit_data.__all__
    assert not hasattr(lit_data, "Schedule")
