"""Running users' transforms: several in turn, and torchvision's on a sample's images."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_data.datasets.base import CaptionTransform, Sample, Transform
from lit_data.errors import LitDataError
from lit_data.plans.seeding import hash_key, keyed_generator, seeded_global_generators


def _require_sample(result: Any) -> Mapping[str, Any]:
    """Return what a user's transform returned, if that is a sample."""
    if not isinstance(result, Mapping):
        raise TypeError(
            f"`transform` must return the sample, not {type(result).__name__}. "
            "A torchvision transform goes into `train_transform`."
        )
    return result


def is_torchvision(transform: object) -> bool:
    """Tell a torchvision transform from a function of a sample, without importing torchvision."""
    if type(transform) is torch.nn.Sequential:
        return True
    return any(kind.__module__.startswith("torchvision.") for kind in type(transform).__mro__)


@dataclass(frozen=True)
class TransformChain:
    """Applies transforms in turn, and puts back the `kept` fields where one drops them."""

    steps: Sequence[Transform]
    kept: Sequence[str] = ("sample_id",)

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Transform a sample."""
        identity = {name: sample[name] for name in self.kept}
        for transform in self.steps:
            sample = {**identity, **_require_sample(transform(sample, rng))}
        return sample


@dataclass(frozen=True)
class SeededCaptionTransform:
    """Gives a `caption_transform` generators of its own, so that it changes no other draw."""

    transform: CaptionTransform

    @classmethod
    def of(cls, given: CaptionTransform | None) -> "SeededCaptionTransform | None":
        """Check the argument."""
        if not (given is None or callable(given)):
            raise LitDataError(
                "`caption_transform` must be a function of a caption and a random generator; got "
                f'{given!r}. Put fixed words into a template, such as "sks, {{txt}}".'
            )
        return None if given is None else cls(given)

    def __call__(self, caption: str, draw: float = 0.0) -> str:
        """Transform a caption. The uniform `draw` that chose it seeds the generators."""
        seed = hash_key("caption", int(draw * 2**53))
        with seeded_global_generators(seed):
            result = self.transform(caption, keyed_generator(seed))
        if not isinstance(result, str):
            raise LitDataError(f"`caption_transform` must return a string; got {result!r}.")
        return str(result)


@dataclass(frozen=True)
class ImageTransform:
    """Calls a torchvision transform once on all of a sample's images, so they share its draws.

    Attributes:
        transform: The user's.
        images: The image fields, the main one first.
        masks: The fields that only move with those.
    """

    transform: Callable[..., Any]
    images: Collection[str]
    masks: Collection[str] = ()

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Return the sample with its images transformed."""
        images = {name: torch.as_tensor(sample[name]) for name in self.images if name in sample}
        if not images:
            raise LitDataError("`train_transform` takes images, and these samples have none.")
        first = next(iter(images.values()))
        alike = [name for name, image in images.items() if image.shape == first.shape]
        stack = torch.stack([images[name] for name in alike]) if len(alike) > 1 else first
        others = {name: image for name, image in images.items() if name not in alike}
        masks = {name: torch.as_tensor(sample[name]) for name in self.masks if name in sample}
        if others or masks:
            stack, results = self._transform_together(stack, others, masks)
        else:
            stack, results = _require_tensor(self.transform(stack)), {}
        made_floats = stack.is_floating_point() and not first.is_floating_point()
        if made_floats and "Normalize" not in repr(self.transform):
            raise LitDataError(
                "`train_transform` gave floats that it has not normalised, and floats are passed "
                "on as they are. End it with `v2.ToDtype(torch.uint8, scale=True)` or `Normalize`."
            )
        results |= zip(alike, stack if len(alike) > 1 else [stack], strict=True)
        absent = (name for name in results if sample.get(f"{name}_valid") is False)
        return sample | results | {name: torch.zeros_like(results[name]) for name in absent}

    def _transform_together(
        self, stack: Tensor, smaller: Mapping[str, Tensor], masks: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        from torchvision.tv_tensors import Image, Mask  # Of plain tensors, only the first changes.

        remedy = "With masks or ids, `train_transform` needs v2 transforms that take a Mask"
        if smaller:
            remedy = (
                "With `enlarge=False`, `train_transform` gets images of two sizes. Use v2 "
                "transforms that neither crop, pad nor resize"
            )
        remedy += ", or write a function of the sample."
        inputs = Image(stack), *map(Image, smaller.values()), *map(Mask, masks.values())
        try:
            is_chain = type(self.transform) is torch.nn.Sequential  # It passes on one argument.
            results = self.transform(inputs) if is_chain else self.transform(*inputs)
            result, *others = map(_require_tensor, results)
        except (TypeError, ValueError, AttributeError) as error:
            raise LitDataError(f"{error}. {remedy}") from error
        for before, after in zip(inputs[1:], others, strict=True):
            scale = stack.shape[-1] // before.shape[-1]
            if list(result.shape[-2:]) != [side * scale for side in after.shape[-2:]]:
                raise LitDataError(f"The images no longer match. {remedy}")
        return result, dict(zip([*smaller, *masks], others, strict=True))


def _require_tensor(result: Any) -> Tensor:
    if not isinstance(result, Tensor):
        raise LitDataError(f"`train_transform` must give a tensor, not {type(result).__name__}.")
    return result.as_subclass(Tensor)
