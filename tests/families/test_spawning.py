"""Every family's dataset in a new interpreter. `loader_contract` pickles each of its modes."""

import pytest

from lit_data import CaptionedDataModule, LoaderOptions, MixedDataModule
from lit_data.testing import write_captioned_data
from lit_data.testing.examples import EXAMPLES
from tests.support import digest


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lit_data.errors.LitDataWarning")
def test_a_spawned_worker_gives_the_batches_of_every_family(tmp_path):
    examples = {name: write(tmp_path / name) for name, write in EXAMPLES.items()}
    photos = write_captioned_data(tmp_path / "captioned", videos=1).parquet

    def first_batches(**arguments):
        sources = {name: example.build(batch_size=1) for name, example in examples.items()}
        sources["captioned"] = CaptionedDataModule(photos, image_size=32, batch_size=1)
        options = LoaderOptions(steps_per_epoch=100, multiprocessing_context="spawn")
        data = MixedDataModule(sources, dict.fromkeys(sources, 1), loader=options, **arguments)
        batches, first = iter(data.train_dataloader()), {}
        while first.keys() != sources.keys():
            batch = next(batches)
            first.setdefault(batch["source"], digest(batch))
        return first

    assert first_batches(num_workers=1) == first_batches()
