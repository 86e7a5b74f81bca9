"""A Fabric program for test_fabric_programs.py. Its arguments are the start method, and how it ends."""

import copy
import pickle
import sys
import time

import lightning as L
import torch
from torch import nn

from lightning_yafsdp.fabric import YaFSDPStrategy


class Trained:
    """Fabric would send tensors to the parent as shared memory, which is gone once the rank has exited."""

    def __init__(self, weights):
        self.weights = weights

    def __deepcopy__(self, memo):
        return pickle.dumps(copy.deepcopy(self.weights))


def train(fabric, ending):
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)))
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
    for step, batch in enumerate(torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))):
        if step == 2 and fabric.global_rank == 1 and ending != "well":
            raise ArithmeticError("the first cause") if ending == "raising" else SystemExit
        optimizer.zero_grad()
        fabric.backward(model(batch).square().mean())
        optimizer.step()
    fabric.save("after.ckpt", {"model": model})
    if fabric.is_global_zero:  # The other rank has nothing left to do, and must serve this one beyond the timeout.
        time.sleep(TIMEOUT + 2 if START_METHOD == "popen" else 0)
        torch.save(model.state_dict(), "weights.pt")
    return Trained(model.state_dict())


START_METHOD, ENDING = sys.argv[1:3]
TIMEOUT = 20

if __name__ == "__main__":
    strategy = YaFSDPStrategy(start_method=START_METHOD, timeout=TIMEOUT, async_checkpoint=True)
    weights = L.Fabric(accelerator="cpu", devices=2, strategy=strategy).launch(train, ENDING)
    if START_METHOD != "popen":
        torch.testing.assert_close(pickle.loads(weights), torch.load("weights.pt"))
