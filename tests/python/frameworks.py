"""Usage: frameworks.py FOLDER STRATEGY FRAMEWORK...

Trains one model with each framework, as a user's script would, and leaves each rank's outcome in
FOLDER. STRATEGY is Lightning's. Every step covers all the data, so the weights do not depend on how
a framework shuffles and shards it.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import init_process_group
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler

import tutti.torch

tutti.torch.make_default()

ROWS, STEPS, RATE = 8, 3, 0.1
DATA = [
    {"x": torch.arange(4.0).add(row).sin(), "y": torch.tensor([row / 4])} for row in range(ROWS)
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 1)

    def forward(self, x, y):
        return {"loss": nn.functional.mse_loss(self.layer(x), y)}


def sgd(model):
    return torch.optim.SGD(model.parameters(), RATE)


def train(model, optimizer, batches, backward=torch.Tensor.backward):
    for _ in range(STEPS):
        for batch in batches:
            optimizer.zero_grad()
            backward(model(**batch)["loss"])
            optimizer.step()


def loss_of(model):
    return model(**torch.utils.data.default_collate(DATA))["loss"].item()


def report(name, model, loss):
    """`loss` is that of the trained model on all the data."""
    rank, backend = (dist.get_rank(), dist.get_backend()) if dist.is_initialized() else (0, None)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.save((backend, weights, float(loss)), Path(sys.argv[1], f"{name}.{rank}"))


def train_with_ddp(name, group=None, **loading):
    model = Model()
    sampler = DistributedSampler(DATA)
    batches = list(DataLoader(DATA, len(sampler), sampler=sampler, **loading))
    train(nn.parallel.DistributedDataParallel(model, process_group=group), sgd(model), batches)
    report(name, model, loss_of(model))


def own_init():
    init_process_group()
    # The worker imports this script again, with a rank's variables.
    train_with_ddp("own_init", num_workers=1, multiprocessing_context="spawn")


def mesh():
    train_with_ddp("mesh", init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),)).get_group())


def accelerator():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model()
    batches = DataLoader(DATA, ROWS // accelerator.num_processes)
    wrapped, optimizer, batches = accelerator.prepare(model, sgd(model), batches)
    train(wrapped, optimizer, batches, accelerator.backward)
    losses = accelerator.gather(model(**next(iter(batches)))["loss"].detach())
    report("accelerator", model, losses.mean())


def trainer():
    from transformers import Trainer, TrainingArguments

    model, rows = Model(), ROWS // int(os.environ.get("WORLD_SIZE", 1))
    arguments = TrainingArguments(
        str(Path(sys.argv[1], "checkpoints")),
        use_cpu=True,
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        label_names=["y"],
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA)
    trainer.train()
    report("trainer", model, trainer.evaluate()["eval_loss"])


def lightning_settings():
    strategy = sys.argv[2]
    return dict(accelerator="cpu", strategy=strategy, devices=1 if strategy == "auto" else 2)


def lightning():
    import lightning
    from lightning_module import Module

    trainer = lightning.Trainer(
        **lightning_settings(), max_epochs=STEPS, logger=False, default_root_dir=sys.argv[1]
    )
    batches = DataLoader(DATA, ROWS // trainer.world_size)
    trainer.fit(Module(Model(), sgd, report), batches, batches)


def train_with_fabric(fabric):
    model = Model()
    wrapped, optimizer = fabric.setup(model, sgd(model))
    batches = fabric.setup_dataloaders(DataLoader(DATA, ROWS // fabric.world_size))
    train(wrapped, optimizer, batches, fabric.backward)
    with torch.inference_mode():
        report("fabric", model, fabric.all_reduce(model(**next(iter(batches)))["loss"]))


def fabric():
    from lightning.fabric import Fabric

    Fabric(**lightning_settings()).launch(train_with_fabric)


if __name__ == "__main__":
    for framework in sys.argv[3:]:
        globals()[framework]()
        # The next framework must start a group of its own. The last one's is left to the exit.
        if framework != sys.argv[-1] and dist.is_initialized():
            dist.destroy_process_group()
