# dermray on a Ray cluster: serve deploy serving/serve_config.yaml
#
# Start Ray on the head node with DERMRAY_TOKEN in its environment. Without it, the service refuses
# every caller from another machine.
proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8000
logging_config:
  enable_access_log: false

applications:
  - name: dermray
    route_prefix: /
    import_path: dermray.serving.deployments:build
    args:
      model: starter  # or a folder that every node can read, such as s3://bucket/model
      # index: s3://bucket/index
    deployments:
      - name: ModelReplica
        # Two replicas share each GPU. On a cluster without GPUs, set num_gpus to 0.
        ray_actor_options: {num_cpus: 2, num_gpus: 0.5}
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 2  # keep it under 4, at which a slow model's queue is full
          upscale_delay_s: 10
          downscale_delay_s: 300
