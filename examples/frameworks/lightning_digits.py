"""Lightning with a plain Trainer. In a job it spans the gang, saves, stops together and resumes.

gang run -N 2 --procs 2 lightning_digits.py
"""

import lightning
import torch
from digits_task import BATCH, EPOCHS, LEARNING_RATE, TRAIN, Network, report
from torch.utils.data import DataLoader, DistributedSampler


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Network()

    def train_dataloader(self):
        # Lightning's own sampler would do, but it shuffles, and the other examples do not.
        ranks, rank = self.trainer.world_size, self.global_rank
        return DataLoader(
            TRAIN, BATCH // ranks, sampler=DistributedSampler(TRAIN, ranks, rank, shuffle=False)
        )

    def training_step(self, batch, batch_idx):
        loss = self.network(*batch)["loss"]
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LEARNING_RATE)


if __name__ == "__main__":
    model = Classifier()
    trainer = lightning.Trainer(max_epochs=EPOCHS, log_every_n_steps=5, enable_progress_bar=False)
    trainer.fit(model)
    report(model.network, trainer.global_rank, trainer.world_size)
