import os

# A process that has started OpenMP's threads cannot fork ranks.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import race_checker  # (it imports torch, which reads the setting above)
import ranks

ranks.AROUND_EVERY_RANK.append(race_checker.checking)
