"""Other libraries' loaders over ours, as docs/loaders.md has it. Each must give what it gives over torch's."""

import sys
import tempfile

import torch

import shmarray as sa
from tests.support import in_a_slot


def trainer():
    import datasets
    import transformers

    def train():
        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(50, (24, 8)).tolist()
        # Large enough for a slot, and taken out before the model sees it.
        rows = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens, "extra": torch.ones(24, 5000)})
        in_slots = []

        class Trainer(transformers.Trainer):
            def compute_loss(self, model, inputs, **options):
                in_slots.append(in_a_slot(inputs.pop("extra")))
                return super().compute_loss(model, inputs, **options)

        with tempfile.TemporaryDirectory() as folder:
            options = {"use_cpu": True, "report_to": [], "save_strategy": "no", "remove_unused_columns": False}
            arguments = transformers.TrainingArguments(folder, num_train_epochs=2, dataloader_num_workers=2, **options)
            return Trainer(model, arguments, train_dataset=rows).train().training_loss, in_slots

    stock_loss, _ = train()
    transformers.trainer.DataLoader = sa.torch.DataLoader
    assert train() == (stock_loss, [True] * 6)


def pyg():
    import torch_geometric

    class GraphLoader(sa.torch.DataLoader, torch_geometric.loader.DataLoader):
        pass

    graphs = [
        torch_geometric.data.Data(torch.rand(50 + index, 200), torch.randint(50, (2, 300)), y=index)
        for index in range(12)
    ]
    options = {"batch_size": 4, "num_workers": 2, "follow_batch": ["x"]}
    stock = torch_geometric.loader.DataLoader(graphs, **options)
    for ours, theirs in zip(GraphLoader(graphs, **options), stock, strict=True):
        assert type(ours) is type(theirs) and ours.keys() == theirs.keys() and in_a_slot(ours.x)
        assert all(torch.equal(ours[key], value) for key, value in theirs)
        assert torch.equal(ours[2].edge_index, theirs[2].edge_index)


def torchdata():
    from torchdata.stateful_dataloader import StatefulDataLoader

    class StatefulLoader(sa.torch.DataLoader, StatefulDataLoader):
        pass

    rows = torch.arange(20.0).repeat_interleave(20_000).reshape(20, -1)

    def resumed(kind, **options):
        torch.manual_seed(0)
        first, second = (kind(rows, 2, shuffle=True, **options) for _ in range(2))
        batches = [next(iter(first))]
        second.load_state_dict(first.state_dict())
        batches += [*second, *second]
        return [batch[:, 0].tolist() for batch in batches], in_a_slot(batches[-1])

    for options in ({}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}):
        expected, _ = resumed(StatefulDataLoader, **options)
        assert len(expected) == 20 and resumed(StatefulLoader, **options) == (expected, bool(options))


globals()[sys.argv[1]]()
print("the same, through slots")
