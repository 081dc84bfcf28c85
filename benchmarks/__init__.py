"""convnetlab beside its peers, timed in one run."""

from convnetlab.utils.memory import tune_memory

tune_memory()  # as the command line does; the peers in this process gain from it too
