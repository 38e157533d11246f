import os
import re

import pytest
import torch

CPU, GPU0, GPU1 = torch.device("cpu"), torch.device("cuda:0"), torch.device("cuda:1")
torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="gone in torch 2.16")

BINDS_GROUPS = torch.__version__ >= "2.15"  # to the GPU of LOCAL_RANK, with no `device_id`


def assert_same(actual, expected, tol=1e-5):
    """The same values, shapes and dtypes, wherever the tensors are."""
    torch.testing.assert_close(actual, expected, atol=tol, rtol=tol, check_device=False)


def raises(kind, *fragments):
    """Expect an error whose message has these fragments, in order."""
    return pytest.raises(kind, match="(?s)" + ".*".join(map(re.escape, fragments)))


def ones(device, *shape, **kwargs):
    return torch.ones(shape, device=device, **kwargs)


def join(backend="nccl", **kwargs):
    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group(backend, **kwargs)
    return rank


class Calls(torch.nn.Module):
    """A module with the given attributes, whose forward is `body(self, ...)`."""

    def __init__(self, body, **attributes):
        super().__init__()
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)
