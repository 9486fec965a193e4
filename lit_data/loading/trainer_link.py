# TEMPORARY
"""Former names."""

from lit_data.loading.lightning import Ranks as Ranks
from lit_data.loading.lightning import TrainerLink as TrainerLink
from lit_data.loading.lightning import logs_this_step as logs_this_step
from lit_data.loading.lightning import predict_loaders_of as predict_loaders_of
from lit_data.loading.lightning import recount_prediction as recount_prediction
from lit_data.loading.lightning import train_loaders_of as train_loaders_of
