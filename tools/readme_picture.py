"""Draw docs/images/lost-buffers.png from a real trace: `python tools/readme_picture.py`."""

from pathlib import Path

import torch
from torch import nn

import dp_lessons

PICTURE = Path(__file__).parent.parent / "docs" / "images" / "lost-buffers.png"


class MyNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.running_mean = 0.9 * self.running_mean + 0.1 * x.mean(0)
        return x - self.running_mean


def main() -> None:
    torch.manual_seed(0)
    with dp_lessons.simulated_gpus(2):
        trace = dp_lessons.trace(nn.DataParallel(MyNorm().cuda()), (5 + torch.randn(8, 3)).cuda())
    PICTURE.write_bytes(trace._repr_png_()[0])


if __name__ == "__main__":
    main()
