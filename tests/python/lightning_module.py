"""For frameworks.py. A spawned rank must import this class, and most runs need no Lightning."""

import lightning


class Module(lightning.LightningModule):
    def __init__(self, model, make_optimizer, report):
        super().__init__()
        self.model, self.make_optimizer, self.report = model, make_optimizer, report

    def configure_optimizers(self):
        return self.make_optimizer(self.model)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", self.model(**batch)["loss"], sync_dist=True)

    def on_train_end(self):
        self.report("lightning", self.model, self.trainer.callback_metrics["loss"])
