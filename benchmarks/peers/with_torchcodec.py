"""torchcodec: its image decoders with torchvision, and clips that its video decoder resizes."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torchcodec.decoders import VideoDecoder, decode_image
from torchcodec.transforms import CenterCrop, Resize

from benchmarks.inputs import FRAME_RATE
from benchmarks.measure import Batch
from benchmarks.peers import common
from benchmarks.workloads.catalog import CLIP_FRAMES, CLIP_RATE, Task


def images(task: Task) -> Iterable[Batch]:
    """Read loose files."""
    return common.file_loader(task, decode_image)


def clips(task: Task) -> Iterable[Batch]:
    """Read a clip from a random place. Approximate seeking spares it a scan of the file."""
    work, files = task.work, common.files_in(task.data, "mp4")
    transforms = [CenterCrop([min(work.input.size)] * 2), Resize([work.side] * 2)]
    step = FRAME_RATE // CLIP_RATE
    span = (CLIP_FRAMES - 1) * step + 1

    def load(file: tuple[Path, str]) -> common.Sample:
        decoder = VideoDecoder(file[0], seek_mode="approximate", transforms=transforms)
        start = torch.randint(len(decoder) - span + 1, ()).item()
        frames = decoder.get_frames_in_range(start, start + span, step).data
        return {"image": common.mirrored_or_not(frames), "caption": file[1]}

    try:
        VideoDecoder(files[0][0], seek_mode="approximate")
    except RuntimeError as error:
        raise common.NotRunnableError("it cannot open a video. Is FFmpeg installed?") from error
    return common.loader_of(files, load, work)
