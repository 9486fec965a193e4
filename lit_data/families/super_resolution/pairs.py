"""Low-quality images that are read from a folder, in place of being made."""

from collections import Counter
from collections.abc import Sequence
from itertools import starmap

from lit_data.arrays import Rect, Size, SourceImage, size_of
from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.families.super_resolution.pair_names import find_naming
from lit_data.families.super_resolution.settings import Fit
from lit_data.readers.images.decode import lazy_image
from lit_data.readers.images.headers import measure_image_file
from lit_data.storage.files import Storage
from lit_data.transforms.geometry import Place, covering_size, crop_rect
from lit_data.views.description import View


class Pairs:
    """A folder that mirrors the targets' names, perhaps as in `0001x4.png` or `a_LR.png`.

    The naming and the scale are found from a few `examples`: each a target's name and its path.

    Attributes:
        scale: How many times as high and wide a target is.
    """

    def __init__(self, storage: Storage, folder: str, examples: Sequence[tuple[str, str]]) -> None:
        self.storage = storage
        self.naming = find_naming(storage, folder, examples)
        found = [or_error(self._scale_of, name, path) for name, path in examples]
        if not (scales := Counter(each for each in found if isinstance(each, int))):
            raise LitDataError(
                f"No pair that was tried fits, such as {found[0]}. Check `low_quality_root`."
            )
        self.scale = scales.most_common(1)[0][0]
        fitting = (pair for pair, scale in zip(examples, found, strict=True) if scale == 1)
        if self.scale == 1 and all(starmap(self._is_copy, fitting)):
            raise LitDataError(
                f"The images in {folder} are copies of the targets. Check `low_quality_root`."
            )

    def __str__(self) -> str:
        return f"{self.naming}, at 1/{self.scale} of the size"

    def views(
        self, name: str, target: SourceImage, size: Size, fit: Fit, place: Place
    ) -> tuple[View, View]:
        """Fit a target and its low-quality image to a bucket.

        All goes by the small one's pixels, so that they stay aligned.
        """
        path, scale = self.naming.path_of(name), self.scale
        low = lazy_image(self.storage.read_sample(path), upright=True)
        _require_scale(path, size_of(target), size_of(low), scale)
        common = Rect(0, 0, *map(min, (side // scale for side in size_of(target)), size_of(low)))
        if not min(common.size):
            raise BadSampleError(name, "image too small", f"each side needs {scale} pixels")
        small = size[0] // scale, size[1] // scale
        if fit == "patch":
            window, grid = crop_rect(common.size, small, place), small
        else:
            window, grid = common, small if fit == "none" else covering_size(common.size, small)
        kept = crop_rect(grid, small, place)

        def view(image: SourceImage, times: int) -> View:
            whole, part = (grid[0] * times, grid[1] * times), window.scaled(times)
            return View.of(image, whole, "lanczos", window=part).keeping(kept.scaled(times))

        return view(target, scale), view(low, 1)

    def _is_copy(self, name: str, target_path: str) -> bool:
        return self.storage.read(self.naming.path_of(name)) == self.storage.read(target_path)

    def _scale_of(self, name: str, target_path: str) -> int:
        path = self.naming.path_of(name)
        large, small = (
            measure_image_file(self.storage, p, upright=True) for p in (target_path, path)
        )
        scale = max(1, round(large[1] / small[1]))
        _require_scale(path, large, small, scale)
        return scale


def _require_scale(path: str, large: Size, small: Size, scale: int) -> None:
    if any(abs(a - b * scale) >= scale for a, b in zip(large, small, strict=True)):
        detail = f"it is {small[1]} x {small[0]}, not 1/{scale} of {large[1]} x {large[0]}"
        raise BadSampleError(path, "low-quality image of another scale", detail)
