"""Former names."""

# TEMPORARY (plumbing)
# ruff: noqa
from lit_data.readers.video.timeline import WHOLE_VIDEO as WHOLE_VIDEO
from lit_data.readers.video.timeline import ClipOptions as ClipOptions
from lit_data.readers.video.timeline import ClipDraw as ClipDraw
from lit_data.readers.video.timeline import frames_between as frames_between
from lit_data.readers.video.timeline import fills as fills
