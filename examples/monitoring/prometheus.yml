# From this folder: prometheus --config.file prometheus.yml --web.listen-address 127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: multigraft
    static_configs:
      - targets: ["localhost:8000"]
    # The file holds the server's key, or among tenants an admin's. Without one, the metrics have
    # no adapter's or tenant's name. Any text will do for a server that has no key.
    authorization:
      credentials_file: multigraft.key
