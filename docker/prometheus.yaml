global:
  scrape_interval: 5s

scrape_configs:
  - job_name: octavo
    authorization:
      credentials_file: /tmp/octavo-key # written by the entrypoint in compose.yaml
    static_configs:
      - targets: ["octavo:8000", "octavo-gpu:8000"] # one that was not started shows as down
