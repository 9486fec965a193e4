"""The options that the two DataModules share, checked."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, get_args

from lit_data.checks import require_choice, require_integer, require_number
from lit_data.errors import LitDataError
from lit_data.families.super_resolution.buckets import Bucket
from lit_data.transforms.degradation import Degradation

Crop = Literal["center", "random", "none"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The DataModules' arguments of the same names, with paths resolved."""

    meta_folder: str
    image_root: str | None
    val_meta_folder: str | None
    buckets: tuple[Bucket, ...]
    crop: Crop
    flip: bool
    short_caption_probability: float
    vary_caption_length: bool
    sync_buckets: bool
    text_features: str | None
    max_text_length: int
    latents: str | None = None
    degradation: Degradation | None = None
    working_directory: str = field(default_factory=lambda: str(Path.cwd()))

    def __post_init__(self) -> None:
        require_choice("crop", self.crop, get_args(Crop))
        require_number("short_caption_probability", self.short_caption_probability, 0, most=1)
        require_integer("max_text_length", self.max_text_length, least=1)
        if self.latents and (self.flip or self.crop == "random"):
            raise LitDataError(
                "Stored `latents` cannot be flipped or cropped. Leave out `flip` and `crop`."
            )

    def for_evaluation(self) -> "Settings | None":
        """Return the settings of the validation data, in which only the degradation is drawn."""
        if not self.val_meta_folder:
            return None
        return replace(
            self,
            meta_folder=self.val_meta_folder,
            crop="none" if self.crop == "none" else "center",
            flip=False,
            short_caption_probability=0.0,
            vary_caption_length=False,
        )
