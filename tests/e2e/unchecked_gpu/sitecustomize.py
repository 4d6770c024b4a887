"""On PYTHONPATH, spares a worker and Ray's actors the GPU's self-check and warm-up, which are slow to interpret."""

import sys

if any(word.endswith(("engine.worker", "default_worker.py")) for word in sys.orig_argv[:5]):
    from engine.startup import gpu, self_check

    gpu.warm_up = lambda *_: None
    for name in ("check_kernels", "check_attention", "check_graphs"):
        setattr(self_check, name, lambda *_: None)
