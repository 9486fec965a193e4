"""Dropping captions from samples that have stored features."""

from dataclasses import dataclass

from lit_data.datasets.base import Sample
from lit_data.transforms.tokens import FixedLengthTokenizer


@dataclass(frozen=True)
class CaptionDropout:
    """Decides anew at each visit, as the features are of the whole caption."""

    probability: float
    tokenizer: FixedLengthTokenizer | None

    def __call__(self, sample: Sample, coin: float) -> Sample:
        """Return the sample, perhaps without its caption, and with the tokens of what is left."""
        if is_dropped := coin < self.probability:
            sample = sample | {"caption": "", "caption_dropped": True}
        if self.tokenizer and (is_dropped or "tokens" not in sample):
            tokens, mask = self.tokenizer(sample["caption"])
            sample = sample | {"tokens": tokens, "token_mask": mask}
        return sample
