apiVersion: 1
providers:
  - name: Octavo
    type: file
    options:
      path: /etc/grafana/dashboards
