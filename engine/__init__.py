"""The worker process: scheduler, models, sampler and kernels."""
