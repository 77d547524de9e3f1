apiVersion: 1
providers:
  - name: azr
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
