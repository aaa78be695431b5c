"""Resuming from a checkpoint that is in the store changes nothing in it."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest

import shmarray as sa

torch = pytest.importorskip("torch")


class OwnLoading(torch.optim.Adam):
    """It does not call its base class."""

    def load_state_dict(self, state_dict):
        self.state.update(zip(self.param_groups[0]["params"], state_dict["state"].values(), strict=True))


def step(optimizer):
    def loss():
        optimizer.zero_grad()
        (value := (optimizer.param_groups[0]["params"][0] ** 4).sum()).backward()
        return value

    optimizer.step(loss)


def new(kind):
    return kind([torch.nn.Parameter(torch.arange(5.0))], lr=0.01)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.LBFGS, OwnLoading])
@pytest.mark.parametrize("source", ["attach", "load", "map"])
def test_an_optimizer_gets_a_state_of_its_own(kind, source, tmp_path):
    step(first := new(kind))
    saved = first.state_dict()
    sa.save(file := tmp_path / "ck.shmarray", saved)
    torch.save(saved, tmp_path / "ck.pt")
    stored = {
        "attach": lambda: sa.share(saved),
        "load": lambda: sa.load(tmp_path / "ck.pt"),
        "map": lambda: sa.load(file, mmap=True, allow_pickle=True),
    }[source]()
    ranks, expected, q = [new(kind), new(kind)], new(kind), sa.Queue()
    expected.load_state_dict(copy.deepcopy(saved))
    for rank in ranks:
        rank.load_state_dict(state_dict=stored)
    q.put(ranks[0].state_dict())
    for optimizer in (*ranks, expected):
        step(optimizer)
    assert repr(stored["state"]) == repr(q.get()["state"]) == repr(saved["state"])
    assert {repr(rank.state_dict()) for rank in ranks} == {repr(expected.state_dict())}


def test_a_scheduler_does_not_keep_the_checkpoint_alive():
    optimizer = torch.optim.Adam([torch.nn.Parameter(torch.ones(1))], lr=torch.tensor(0.1))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scheduler.load_state_dict(sa.share(scheduler.state_dict(), name="checkpoint"))
    assert not sa.exists("checkpoint") and scheduler.get_last_lr() == [0.1]


def test_a_private_state_is_loaded_as_torch_loads_it():
    sa.zeros(1)
    step(first := new(torch.optim.Adam))
    (second := new(torch.optim.Adam)).load_state_dict(first.state_dict())
    assert second.state_dict()["state"][0]["exp_avg"] is first.state_dict()["state"][0]["exp_avg"]


def test_a_write_to_a_read_only_tensor_shows_only_in_its_own_object():
    weight = torch.ones(5000)
    stored = sa.share({"weight": weight, "tied": weight[1:]}, name="model")
    attached = [sa.attach("model", mode="r") for _ in range(2)]
    attached += [pickle.loads(ForkingPickler.dumps(attached[0])) for _ in range(2)]
    for factor, each in enumerate(attached, 2):
        each["weight"].mul_(factor)
    assert [each["tied"].mean() for each in (stored, *attached)] == [1, 2, 3, 4, 5]
