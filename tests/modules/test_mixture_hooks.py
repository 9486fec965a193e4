from unittest import mock

import pytest

from lit_data import LitDataError, MixedDataModule
from tests.contract.training import fit
from tests.toy import ToyData


def test_a_trainer_reaches_the_sources_own_hooks():
    source = ToyData()
    with mock.patch.multiple(source, prepare_data=mock.DEFAULT, teardown=mock.DEFAULT) as hooks:
        fit(MixedDataModule([source]), {"max_steps": 1})
    hooks["prepare_data"].assert_called_once_with()
    hooks["teardown"].assert_called_once_with("fit")


def test_scaling_a_mixtures_batch_size_is_refused():
    data = MixedDataModule([ToyData()])
    with pytest.raises(LitDataError, match="Set each source's"):
        data.batch_size *= 2
