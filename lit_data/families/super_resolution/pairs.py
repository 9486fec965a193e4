"""Low-quality images that are read from a folder, in place of being made."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

from lit_data.arrays import Rect, Size, SourceImage, size_of
from lit_data.errors import BadSampleError, LitDataError, or_error
from lit_data.families.super_resolution.settings import Fit
from lit_data.readers.images.decode import lazy_image
from lit_data.readers.images.headers import measure_image_file
from lit_data.readers.media import media_kind
from lit_data.storage.files import Storage, join
from lit_data.storage.folders import is_folder, list_folder
from lit_data.storage.locations import Location, below_any_folder, leading_folders
from lit_data.transforms.geometry import Place, covering_size, crop_rect
from lit_data.views.description import View

_SUFFIX = re.compile(r"(?:[xX]\d|[-_ @])[^.]*\.[^.]+|\.[^.]+")  # Such as `x4.png` or `_lr.jpg`.


class Pairs:
    """A folder that mirrors the targets' names, perhaps with a suffix, as in `0001x4.png`.

    The suffix and the scale are found from a few `examples`: each a target's name and its path.

    Attributes:
        scale: How many times as high and wide a target is.
    """

    def __init__(self, storage: Storage, folder: str, examples: Sequence[tuple[str, str]]) -> None:
        self.storage = storage
        names = [below_any_folder(name) for name, _ in examples]
        self.location, self.ending = _find_naming(storage, folder, names)
        found = [or_error(self._scale_of, name, path) for name, path in examples]
        if not (scales := Counter(each for each in found if isinstance(each, int))):
            raise LitDataError(
                f"No pair that was tried fits, such as {found[0]}. Check `low_quality_root`."
            )
        self.scale = scales.most_common(1)[0][0]

    def __str__(self) -> str:
        named = f", named *{self.ending}" if self.ending else ""
        return f"{self.location}{named}, at 1/{self.scale} of the size"

    def views(
        self, name: str, target: SourceImage, size: Size, fit: Fit, place: Place
    ) -> tuple[View, View]:
        """Fit a target and its low-quality image to a bucket.

        All goes by the small one's pixels, so that they stay aligned.
        """
        path, scale = self._path_of(name), self.scale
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

    def _path_of(self, name: str) -> str:
        name = below_any_folder(name)
        return self.location.of(posixpath.splitext(name)[0] + self.ending if self.ending else name)

    def _scale_of(self, name: str, target_path: str) -> int:
        path = self._path_of(name)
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


def _find_naming(storage: Storage, folder: str, names: Sequence[str]) -> tuple[Location, str]:
    """Return where some targets' low-quality images lie, and any other ending that they have."""
    files_in = cache(
        lambda path: list_folder(storage, path).files if is_folder(storage, path) else []
    )
    for location in (Location(folder, dropped) for dropped in leading_folders(names)):
        paths = list(map(location.of, names))
        if 2 * sum(map(storage.exists, paths)) > len(paths):
            return location, ""
        counts: Counter[str] = Counter()
        for parent, _, name in (path.rpartition("/") for path in paths):
            stem = posixpath.splitext(name)[0]
            alike = (
                n[len(stem) :] for n in files_in(parent) if n.startswith(stem) and media_kind(n)
            )
            counts.update(filter(_SUFFIX.fullmatch, alike))
        endings = [ending for ending, count in counts.items() if 2 * count > len(paths)]
        if len(endings) > 1:
            raise LitDataError(
                f"{folder} has several images for each target, ending in {endings}. Give "
                "`low_quality_root` a folder with one of them."
            )
        if endings:
            return location, endings[0]
    raise LitDataError(
        f"Found no low-quality images, such as {join(folder, names[0])} or that name with a suffix "
        f"like x4. The folder's first files are {files_in(folder)[:5]}. Check `low_quality_root`."
    )
