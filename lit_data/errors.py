"""The exceptions and the warning that lit_data raises, and notes on ambiguous files."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from lit_data.credentials import without_secrets

T = TypeVar("T")

_collector: "ContextVar[Ambiguities | None]" = ContextVar("ambiguities", default=None)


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
        # Secrets are removed now, as indexes store these attributes.
        self.source, self.detail = without_secrets(str(source)), without_secrets(str(detail))
        self.reason = reason
        super().__init__(self.source, reason, self.detail)

    def __str__(self) -> str:
        detail = f" ({self.detail})" if self.detail else ""
        return for_message(f"{self.source}: {self.reason}{detail}")


class NoDataError(LitDataError):
    """A path leads to no data, which a run from stored features can do without."""


class UnreachableError(LitDataError):
    """A server does not answer, or refuses to."""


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


def size_mismatch(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> BadSampleError:
    """Make the error for an image whose height and width are not the expected ones."""
    detail = f"it is {found[1]} x {found[0]}, but should be {expected[1]} x {expected[0]}"
    return BadSampleError(name, "wrong image size", detail)


def or_error(function: Callable[..., T], *arguments: Any) -> T | BadSampleError:
    """Return what a function returns, or the `BadSampleError` that it raises."""
    try:
        return function(*arguments)
    except BadSampleError as error:
        # A copy, as the traceback would keep the file's content alive.
        return BadSampleError(error.source, error.reason, error.detail)


def only(outcomes: Iterable[T | BadSampleError]) -> T:
    """Return the outcome of a batch of one, or raise it."""
    (outcome,) = outcomes
    if isinstance(outcome, BadSampleError):
        raise outcome
    return outcome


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


# Ambiguous files load, but may have been meant otherwise than they are read. A decoder notes each
# as it meets it. The notes travel with the batch, so that the main process can warn once however
# many workers there are, and `lit-data check` can count them.


class Ambiguity(NamedTuple):
    """A file that may have been read otherwise than it was meant.

    Attributes:
        source: The file.
        reason: A few fixed words, under which it is counted.
        advice: How it is read, and the option that settles it.
    """

    source: str
    reason: str
    advice: str

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}. {self.advice}"


class Ambiguities:
    """Keeps the first ambiguity of each reason until they are taken.

    Attributes:
        thorough: Whether decoders also look for what is too common to warn of.
    """

    def __init__(self, thorough: bool = False) -> None:
        self.thorough = thorough
        self.first: dict[str, Ambiguity] = {}

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Collect this thread's calls of `note_ambiguity` during a block."""
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    def take(self) -> list[Ambiguity]:
        """Return what has been noted, and forget it."""
        return [self.first.pop(reason) for reason in list(self.first)]


def note_ambiguity(source: str, reason: str, advice: str) -> None:
    """Report a file to the loader that is reading it, if one is."""
    if collector := _collector.get():
        collector.first.setdefault(reason, Ambiguity(source, reason, advice))


def is_thorough() -> bool:
    """Tell whether the files are being checked, and not read for a run."""
    collector = _collector.get()
    return collector is not None and collector.thorough
