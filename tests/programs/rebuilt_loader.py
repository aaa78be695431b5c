import sys

import torch

import shmarray as sa
from tests.support import in_a_slot

loader = sa.torch.DataLoader(torch.arange(40.0).repeat_interleave(20_000).reshape(40, -1), 2, num_workers=2)
in_slots = []

if sys.argv[1] == "accelerate":
    from accelerate import Accelerator

    rebuilt = Accelerator(cpu=True).prepare(loader)
    in_slots = [in_a_slot(batch) and batch[0, -1] == 2 * number for number, batch in enumerate(rebuilt)]
else:
    import lightning

    class Model(lightning.LightningModule):
        def predict_step(self, batch, number):
            in_slots.append(in_a_slot(batch) and batch[0, -1] == 2 * number)

    # To predict, Lightning builds the loader anew around a batch sampler of its own.
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.predict(Model(), loader)
    rebuilt = trainer.predict_loop._combined_loader.flattened[0]

assert rebuilt is not loader
print("rebuilt, and", int(sum(in_slots)), "batches came in slots")
