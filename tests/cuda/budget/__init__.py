"""`make gpu-budget`: what the CUDA back end costs, counted from its compiled code with no GPU."""
