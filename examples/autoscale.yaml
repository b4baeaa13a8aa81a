# For a Ray cluster on whose nodes multigraft[ray] is installed: serve deploy autoscale.yaml
http_options:
  host: 127.0.0.1 # To serve other machines, use 0.0.0.0 and set api_key.
  port: 8000

applications:
  - name: multigraft
    import_path: multigraft.cluster.builder:build
    args: # the flags of `multigraft serve`, with underscores
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      adapter_dir: /mnt/adapters # the same folder on every node
      num_threads: 4 # A replica asks Ray for as many CPUs. For GPUs, set `device: cuda`.
    deployments:
      - name: Ingress
        num_replicas: 2 # previous_response_id needs 1, since ingresses share no store.
      - name: Replica
        graceful_shutdown_timeout_s: 600 # for its streams to end, when it is scaled away
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 32
          upscale_delay_s: 10
          downscale_delay_s: 300
