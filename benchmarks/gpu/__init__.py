"""All that `make test-gpu` runs. `plan.py` lists the stages."""
