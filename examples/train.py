"""train.py [--epochs N]: a small PyTorch job with a common leak, for the tutorial."""

import argparse
from typing import List

import torch
from torch import nn


def validate(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(images), labels)


def train(epochs: int) -> None:
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 32 * 32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    images, labels = torch.randn(128, 3, 32, 32), torch.randint(4, (128,))
    history: List[object] = []
    for epoch in range(1, epochs + 1):
        print(f"Epoch {epoch}/{epochs}", flush=True)
        for batch in torch.randint(128, (100, 16)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        loss = validate(model, images, labels)
        history.append(loss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=200)
    torch.set_num_threads(1)
    train(parser.parse_args().epochs)
