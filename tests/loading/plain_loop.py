"""A script for torchrun: two epochs, with no Trainer and no `set_epoch`."""

import sys
from pathlib import Path

import torch.distributed

from tests.support import digests
from tests.toy import ToyData

if __name__ == "__main__":
    loader = ToyData().train_dataloader()
    torch.distributed.init_process_group("gloo")
    seen = digests(loader) + digests(loader)
    Path(sys.argv[1], str(torch.distributed.get_rank())).write_text(" ".join(seen))
    torch.distributed.destroy_process_group()
