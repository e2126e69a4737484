"""PyTorch: forward and backward passes of a small transformer, at four shapes."""

import torch


def run() -> float:
    torch.manual_seed(4)
    width = 128
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2)
    total = 0.0
    for batch, length in (8, 128), (4, 384), (16, 64), (6, 256):
        model.zero_grad()
        inputs = torch.randn(batch, length, width)
        torch.nn.functional.mse_loss(model(inputs), inputs).backward()
        total += sum(float(weights.grad.norm()) for weights in model.parameters())
    return total
