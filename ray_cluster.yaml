# A CPU head and autoscaling GPU workers on AWS: `ray up ray_cluster.yaml`.
# Fill in the four values marked CHANGE first. docs/clusters.md has the rest.
cluster_name: dermray
max_workers: 16
upscaling_speed: 1.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
  # A private subnet gives nodes no public address, so run `ray up` inside the VPC or over a VPN.
  use_internal_ips: true

auth:
  ssh_user: ubuntu

head_node_type: head

available_node_types:
  head:
    # It lists files and writes results. With CPUs, it would be given the work when no GPU is up.
    resources: {CPU: 0}
    node_config: &node
      InstanceType: m7i.2xlarge
      ImageId: ami-CHANGE # Ubuntu 24.04 with NVIDIA's driver, such as AWS's Deep Learning Base AMI
      SubnetIds: [subnet-CHANGE] # private, with a route to S3, PyPI and GitHub (for Python)
      # Yours, admitting only its own members and SSH from your network. Without one, Ray would
      # make a group that opens SSH to the world.
      SecurityGroupIds: [sg-CHANGE]
      IamInstanceProfile: {Name: CHANGE} # may use your buckets, and start and stop instances
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu_spot:
    min_workers: 0
    max_workers: 15
    resources: {}
    node_config:
      <<: *node
      InstanceType: g6.4xlarge
      InstanceMarketOptions: {MarketType: spot}
  gpu_on_demand:
    # One stays up, so that jobs start at once. With 0, a job first waits for a node.
    min_workers: 1
    max_workers: 1
    resources: {}
    node_config:
      <<: *node
      InstanceType: g6.4xlarge

file_mounts:
  ~/dermray: .
  # Make one with `ray get-auth-token --generate`.
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands:
  - sudo apt-get update -q && sudo apt-get install -y -q python3-venv
  # All nodes need the same patch release of Python, and a release of uv always fetches the same.
  - python3 -m venv ~/uv && ~/uv/bin/pip install --quiet uv==0.14.0
  - test -d ~/venv || ~/uv/bin/uv venv --seed --managed-python --python 3.14 ~/venv
  - ~/uv/bin/uv pip install --python ~/venv --compile-bytecode -c ~/dermray/constraints.txt ~/dermray
  - grep -q venv/bin ~/.profile || echo 'export PATH=~/venv/bin:$PATH RAY_AUTH_MODE=token' >> ~/.profile

# Without this, Ray would add a command that calls the system's pip.
head_setup_commands: ["true"]

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
