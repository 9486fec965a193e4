"""The exceptions and the warning that lit_data raises."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from lit_data.credentials import without_secrets

T = TypeVar("T")


class LitDataError(Exception):
    """A fault in the data or the options. The message names the file, the cause and the remedy.

    Secrets in URLs are hidden and control characters escaped, so it may quote any name or caption.

    Examples:
        >>> from lit_data import CaptionedDataModule
        >>> CaptionedDataModule("photos", batch_size=0)
        Traceback (most recent call last):
        lit_data.errors.LitDataError: `batch_size` must be...
    """

    def __str__(self) -> str:
        return for_message(super().__str__())

    def __repr__(self) -> str:
        return without_secrets(super().__repr__())


class BadSampleError(LitDataError):
    """One sample cannot be read. It is the only error that a loader may skip.

    Args:
        source: The file at fault, with its line or member if it has one.
        reason: A few fixed words, under which `data.skipped` counts the sample.
        detail: What is wrong in this case.

    Examples:
        >>> from lit_data import BadSampleError, SyntheticCaptionDataModule
        >>> def reject_one(sample, rng):
        ...     if sample["sample_id"].endswith("3"):
        ...         raise BadSampleError(sample["sample_id"], "too dark", "its mean is under 5")
        ...     return sample
        >>> data = SyntheticCaptionDataModule(12, num_val_samples=12, transform=reject_one)
        >>> sum(len(batch["image"]) for batch in data.val_dataloader()), data.skipped
        (11, Counter({'too dark': 1}))
    """

    def __init__(self, source: str, reason: str, detail: str = "") -> None:
        # Indexes store these, so the secrets go at once.
        self.source, self.detail = without_secrets(str(source)), without_secrets(str(detail))
        self.reason = reason
        super().__init__(self.source, reason, self.detail)

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return for_message(f"{self.source}: {self.reason}{detail}")


class NoDataError(LitDataError):
    """A path leads to no data, which a run from stored features can do without."""


class LitDataWarning(UserWarning):
    """The run goes on, but not quite as it was asked to.

    Examples:
        >>> import warnings
        >>> from lit_data import LitDataWarning, SyntheticCaptionDataModule
        >>> with warnings.catch_warnings(action="error", category=LitDataWarning):
        ...     SyntheticCaptionDataModule(3, buckets=False).setup("fit")
        Traceback (most recent call last):
        lit_data.errors.LitDataWarning: ...repeat...
    """

    def __str__(self) -> str:
        return for_message(super().__str__())


def or_error(function: Callable[..., T], *arguments: Any) -> T | BadSampleError:
    """Return what a function returns, or the `BadSampleError` that it raises."""
    try:
        return function(*arguments)
    except BadSampleError as error:
        # A copy, as the traceback would keep the file's content alive.
        return BadSampleError(error.source, error.reason, error.detail)


def printable(text: str) -> str:
    """Escape control characters, so that a file name or a caption cannot garble a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def for_message(text: str) -> str:
    """Make a text one printable line, without the user parts and query values of its URLs."""
    return printable(without_secrets(text))


def warn(*messages: str) -> None:
    """Issue each message as a `LitDataWarning`."""
    for message in messages:
        warnings.warn(without_secrets(message), LitDataWarning, stacklevel=3)
