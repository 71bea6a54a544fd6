"""A Metaflow flow whose training step is a gang: Lightning on two nodes, with two ranks on each.

python metaflow_digits.py run
"""

from metaflow import FlowSpec, Parameter, current, gang, retry, step


class Digits(FlowSpec):
    nodes = Parameter("nodes", default=2)

    @step
    def start(self):
        self.next(self.train, num_parallel=self.nodes)

    # A retry carries on from the checkpoint that gangrun's Lightning callback saved.
    @retry(times=2, minutes_between_retries=0)
    @gang(procs=2)
    @step
    def train(self):
        import lightning
        from digits_task import EPOCHS, report
        from lightning_digits import Classifier

        model = Classifier()
        trainer = lightning.Trainer(max_epochs=EPOCHS, log_every_n_steps=5, enable_progress_bar=False)
        trainer.fit(model)
        report(model.network, trainer.global_rank, trainer.world_size)
        self.node = current.parallel.node_index
        self.weights = {name: tensor.tolist() for name, tensor in model.network.state_dict().items()}
        self.next(self.join)

    @step
    def join(self, inputs):
        self.weights = inputs[0].weights
        self.outcome = {"agreeing nodes": [task.node for task in inputs if task.weights == self.weights]}
        self.next(self.end)

    @step
    def end(self):
        print(self.outcome)


if __name__ == "__main__":
    Digits()
