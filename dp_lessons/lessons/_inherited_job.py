"""The final's job: a small transformer, and the code that trains it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

WORDS, PAD = 8, -100


def sentences(count: int, seed: int) -> Tensor:
    """Rows of up to 9 words, padded. Each counts upwards, and the short ones count down."""
    generator = torch.Generator().manual_seed(seed)
    start, length = (
        torch.randint(low, top, (count, 1), generator=generator)
        for low, top in ((0, WORDS), (2, 10))
    )
    words = (start + torch.arange(9) * torch.where(length > 4, 1, -1)) % WORDS
    return words.masked_fill(torch.arange(9) >= length, PAD)


class TinyTransformer(nn.Module):
    """Gives, for each word, the logits of the next one."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.head = nn.Linear(8, WORDS)

    def forward(self, words: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(words.size(1), words.device)
        return self.head(self.layer(self.embed(words.clamp(min=0)), mask, is_causal=True))


class InheritedJob:
    def __init__(self, model: TinyTransformer, max_norm: float = 0.5) -> None:
        self.net, self.max_norm = model.cuda(), max_norm
        self.net.embed.requires_grad_(False)  # for the first epoch
        self.model = DistributedDataParallel(self.net)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.5, momentum=0.5)

    def start_epoch(self, epoch: int) -> None:
        if epoch == 1:
            self.net.embed.requires_grad_(True)

    def batches(self, data: Any, epoch: int) -> list[Tensor]:
        """This rank's batches for one epoch."""
        sampler: DistributedSampler = DistributedSampler(data)
        return [batch.cuda() for batch in DataLoader(data, 4, sampler=sampler)]

    def loss(self, model: nn.Module, batch: Tensor, reduction: str = "mean") -> Tensor:
        logits = model(batch[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction=reduction)

    def step(self, batch: Tensor) -> None:
        """One step on the mean loss over the real words, in two pieces to save memory."""
        self.optimizer.zero_grad()
        for piece in batch.chunk(2):
            (self.loss(self.model, piece) / 2).backward()
            nn.utils.clip_grad_norm_(self.net.parameters(), self.max_norm)
        self.optimizer.step()

    @torch.no_grad()
    def validate(self, data: Any) -> float:
        """The mean loss over the real words of `data`."""
        sampler: DistributedSampler = DistributedSampler(data, shuffle=False)
        return self.loss(self.net, data[list(sampler)].cuda()).item()
