import numpy as np
import torch

from lit_data.views import on_device, pixel_work
from tests.support import after_pixel_work


def packed(samples):
    """The batch that a worker sends for some samples, all of whose fields are deferred."""
    samples = list(map(after_pixel_work, samples))
    fields, arrays = on_device.pack({name: [s[name] for s in samples] for name in samples[0]})
    data = np.empty(arrays.size, np.uint8)
    arrays.write(data)
    return fields | {"view_data": torch.from_numpy(data)}


def by_both(samples, name="image"):
    """One field as the device renders it and as the worker does, channels first."""
    theirs = np.stack([pixel_work.rendered(sample)[name] for sample in samples])
    theirs = np.moveaxis(theirs, -1, -3) if theirs.dtype == np.uint8 else theirs
    return on_device.render(packed(samples))[name].numpy(), theirs
