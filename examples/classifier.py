"""Training on scikit-learn's handwritten digits, with stock torch's loader and with the drop-in one.

python examples/classifier.py
"""

import torch
from sklearn.datasets import load_digits

import shmarray as sa


def train(loader_class):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # with more, the last digits vary from run to run
    images, labels = load_digits(return_X_y=True)
    dataset = torch.utils.data.TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    loader = loader_class(dataset, batch_size=128, shuffle=True, num_workers=2, persistent_workers=True)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(5):
        for batch, targets in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch), targets).backward()
            optimizer.step()
    return torch.nn.functional.cross_entropy(model(dataset.tensors[0]), dataset.tensors[1]).item()


if __name__ == "__main__":
    print("torch:   ", train(torch.utils.data.DataLoader))
    print("shmarray:", train(sa.torch.DataLoader))
