"""Transformers' Trainer. In a job its checkpoints become the gang's, and a restart resumes from them.

gang run -N 2 trainer_digits.py
"""

import os

from digits_task import BATCH, EPOCHS, LEARNING_RATE, TRAIN, Network, report
from torch.utils.data import SequentialSampler, StackDataset
from transformers import Trainer, TrainingArguments


class InOrder(Trainer):
    """Only so that the result can be compared with the other examples'."""

    def _get_train_sampler(self, *_):
        return SequentialSampler(self.train_dataset)


def train(callbacks=None):
    arguments = TrainingArguments(
        output_dir="trainer-output",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH // int(os.environ.get("WORLD_SIZE", 1)),
        optim="sgd",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=5,
        save_steps=20,
        save_total_limit=2,
        disable_tqdm=True,
        report_to="none",
    )
    network, (images, labels) = Network(), TRAIN.tensors
    data = StackDataset(images=images, labels=labels)
    InOrder(model=network, args=arguments, train_dataset=data, callbacks=callbacks).train()
    report(network, arguments.process_index, arguments.world_size)


if __name__ == "__main__":
    train()
