import os

# A process that has started OpenMP's threads cannot fork ranks.
os.environ["OMP_NUM_THREADS"] = "1"
# Nor can one that has seen a GPU. The tests in gpu/ start fresh processes, and give them the devices back.
os.environ.setdefault("TESTS_HIDDEN_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import race_checker  # (it imports torch, which reads the setting above)
import ranks

ranks.AROUND_EVERY_RANK.append(race_checker.checking)


def pytest_sessionstart():
    """Autograd counts devices at its first use, and a process that has found one cannot fork ranks. In a CUDA build
    of torch, fake tensors make it find one."""
    import torch

    torch.ones((), requires_grad=True).backward()
