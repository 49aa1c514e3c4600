# DeepSeek-R1 under SGLang on one GB200 NVL72 rack, which has 18 hosts with four GPUs each. Five replicas of two hosts
# compute prompts. One of eight hosts generates, with attention on each GPU alone and the experts spread over all 32.
# This graph has not been run on GPUs.
#
#   dynamo-run render configs/nvl72.yaml --target grove --compute-domain
version: 1
model: deepseek-ai/DeepSeek-R1
topology: rack
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  prefill:
    kind: prefill
    engine: sglang
    replicas: 5
    device: cuda
    hosts: 2
    tensor_parallel: 8
    block_size: 64
    start_timeout: 1h
    image: lmsysorg/sglang:v1.0.1
    command: >-
      env NCCL_MNNVL_ENABLE=1 NCCL_CUMEM_ENABLE=1 SGLANG_MOONCAKE_CUSTOM_MEM_POOL=NVLINK
      sglang serve --model-path {model} --host {host} --port {port} --page-size 64
      --nnodes {hosts} --node-rank {host_rank} --dist-init-addr {leader}:{leader_port} --tp-size {gpus}
      --disaggregation-mode prefill --disaggregation-bootstrap-port {transfer_port}
      --kv-events-config '{"publisher": "zmq", "bind": true, "topic": "kv-events", "buffer_steps": 10000,
      "endpoint": "tcp://127.0.0.1:{events_port}", "replay_endpoint": "tcp://127.0.0.1:{replay_port}"}'
  decode:
    kind: decode
    engine: sglang
    device: cuda
    hosts: 8
    data_parallel: 32
    expert_parallel: 32
    block_size: 64
    cache_ttl: 0s  # A decode server keeps no prefixes.
    start_timeout: 1h
    image: lmsysorg/sglang:v1.0.1
    command: >-
      env NCCL_MNNVL_ENABLE=1 NCCL_CUMEM_ENABLE=1 SGLANG_MOONCAKE_CUSTOM_MEM_POOL=NVLINK
      sglang serve --model-path {model} --host {host} --port {port} --page-size 64
      --nnodes {hosts} --node-rank {host_rank} --dist-init-addr {leader}:{leader_port} --tp-size {gpus}
      --attn-dp-size {data_parallel} --enable-dp-lm-head --moe-dense-tp-size 1
      --ep-size {expert_parallel} --moe-a2a-backend deepep --deepep-mode low_latency
      --disaggregation-mode decode --incremental-streaming-output
edges:
  - gateway -> router -> prefill -> decode
