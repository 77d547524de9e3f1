global:
  scrape_interval: 10s
  evaluation_interval: 30s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: azr
    static_configs:
      - targets: ["127.0.0.1:9477"]

  # The run lists its SGLang servers, whose ports change when they are started again.
  - job_name: sglang
    http_sd_configs:
      - url: http://127.0.0.1:9477/targets
        refresh_interval: 10s
