# For `octavo ray --config docker/ray.yaml`. The server's own settings stay flags, OCTAVO_* variables and .env.

# A running Ray cluster: "auto" on one of its nodes, or its head's HOST:PORT. Unset: a Ray of its own, on loopback.
# address: auto

# The application's name in that cluster.
name: octavo

# Ray Serve's autoscaling_config, with any of its fields. A request is ongoing while it runs or waits.
autoscaling_config:
  min_replicas: 2
  max_replicas: 4
  target_ongoing_requests: 16
  upscale_delay_s: 10
  downscale_delay_s: 300

# A conversation keeps to its replica until the busiest has this many more requests than the idlest.
imbalanced_threshold: 8
