import torch


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.both = torch.nn.Linear(2, 4)

    def forward(self, t, y):
        value, gate = self.both(y).chunk(2, -1)
        return value.tanh() * gate.sigmoid()
