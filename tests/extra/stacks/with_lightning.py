"""Trains and validates a regressor with Lightning. Usage: OUT STRATEGY"""

import sys
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))

    def training_step(self, batch):
        assert batch[0].is_cuda
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    out, strategy = Path(sys.argv[1]), sys.argv[2]
    lightning.seed_everything(0)
    x = torch.randn(32, 6)
    data = TensorDataset(x, x[:, :1] * x[:, 1:2])
    trainer = lightning.Trainer(
        accelerator="gpu", strategy=strategy, max_epochs=4, default_root_dir=out, logger=False
    )
    # An epoch is one step, so the order in which the sampler deals the data does not matter.
    loader = DataLoader(data, len(data) // trainer.world_size)
    trainer.fit(Regressor(), loader, loader)
    if trainer.is_global_zero:
        saved = torch.load(next(out.glob("checkpoints/*.ckpt")), weights_only=False)["state_dict"]
        values = {"loss": trainer.callback_metrics["loss"], **saved}
        result = {
            "values": values,
            "gpus": trainer.world_size,
            "device": trainer.strategy.root_device.type,
        }
        torch.save(result, out / "result.pt")
