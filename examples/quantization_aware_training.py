"""Train a small network whose weights will be stored as MXFP4, and compare it with one that is quantized afterwards.

Run it with `python examples/quantization_aware_training.py`. It needs torch, and no GPU or download.
"""

import tempfile
from pathlib import Path

import torch
from torch import nn

import narrowcast as nc

SCHEME, STEPS = "mxfp4", 300
# fake_quantize and convert have different default rules, so both are given this one.
RULE = "floor"


class QuantizedLinear(nn.Linear):
    """Computes with the weights as they will be stored. The gradient updates the wide weights behind them."""

    def forward(self, x):
        return nn.functional.linear(x, nc.fake_quantize(self.weight, SCHEME, rule=RULE), self.bias)


def network(linear):
    torch.manual_seed(1)
    return nn.Sequential(linear(32, 128), nn.ReLU(), linear(128, 4))


def train(model, inputs, targets):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    losses = []
    for _ in range(STEPS):
        rows = torch.randint(len(inputs), (256,))
        loss = nn.functional.mse_loss(model(inputs[rows]), targets[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def export(model, folder):
    """Write a checkpoint that stores each matrix in 4.25 bits a weight, and return its path."""
    wide, narrow = folder / "wide.safetensors", folder / f"{SCHEME}.safetensors"
    nc.save_file(model.state_dict(), wide)
    nc.convert(wide, narrow, to=SCHEME, rule=RULE)
    return narrow


def load(path):
    """An ordinary network with a checkpoint's weights."""
    weights = {}
    for name, value in nc.load_file(path).items():
        weights[name] = torch.tensor(nc.dequantize(value) if isinstance(value, nc.Quantized) else value)
    served = network(nn.Linear)
    served.load_state_dict(weights)
    return served


@torch.no_grad()
def loss_when_stored(model, inputs, targets):
    with tempfile.TemporaryDirectory() as folder:
        served = load(export(model, Path(folder)))
    return nn.functional.mse_loss(served(inputs), targets).item()


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The matrices are too small to share out.
    inputs = torch.randn(10_000, 32)
    targets = inputs @ torch.randn(32, 4) / 6
    training, held_out = (inputs[:8000], targets[:8000]), (inputs[8000:], targets[8000:])

    aware, ordinary = network(QuantizedLinear), network(nn.Linear)
    losses = train(aware, *training)
    train(ordinary, *training)
    for step in (*range(0, STEPS, 50), STEPS - 1):
        print(f"step {step:3}  loss {losses[step]:.4f}")
    aware_loss, ordinary_loss = loss_when_stored(aware, *held_out), loss_when_stored(ordinary, *held_out)
    print(f"held-out loss as {SCHEME}: {aware_loss:.4f} trained for it, {ordinary_loss:.4f} quantized afterwards")
    return losses, aware_loss, ordinary_loss


if __name__ == "__main__":
    main()
