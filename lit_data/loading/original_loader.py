# TEMPORARY
"""Former names."""

from lit_data.loading.loader import EvaluationLoader as EvaluationLoader
from lit_data.loading.loader import Loader as Loader
from lit_data.loading.loader import TrainingLoader as TrainingLoader
from lit_data.loading.original import OriginalForm as OriginalForm

OriginalLoader = Loader
OriginalTrainingLoader = TrainingLoader
OriginalEvaluationLoader = EvaluationLoader
