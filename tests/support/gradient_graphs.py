"""Modules for export_gradients, and what their graphs must give."""

import copy

import torch
from torch import nn


class Function(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


def square(y):
    return y.square().mean()


def run_by_name(session, feed):
    return dict(zip([entry.name for entry in session.get_outputs()], session.run(None, feed), strict=True))


def assert_like_autograd(results, module, feed, loss=lambda result: result):
    """Element by element, against the module in float64."""
    wide = copy.deepcopy(module).double()
    feed = {
        name: x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for name, x in feed.items()
    }
    (value := loss(wide(**feed))).backward()
    sources = feed | dict(wide.named_parameters())
    wanted = {"loss": value.double()} | {
        f"{name}.grad": x.grad for name, x in sources.items() if x.grad is not None
    }
    found = {name: x.double() for name, x in results.items() if name == "loss" or name.endswith(".grad")}
    largest = max(x.abs().max().item() for name, x in wanted.items() if name != "loss")
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-6 * largest)
