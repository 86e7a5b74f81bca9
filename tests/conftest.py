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
