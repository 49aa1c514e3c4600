# One SGLang server computes prompts and sends the KV cache over NIXL to two others, which generate. Each has a GPU.
# This graph has not been run on GPUs.
version: 1
model: Qwen/Qwen3-8B
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  prefill:
    kind: prefill
    engine: sglang
    device: cuda
    image: lmsysorg/sglang:v1.0.1
    # Decode servers call this one's bootstrap port, so it listens on {host}.
    command: >-
      sglang serve --model-path {model} --host {host} --port {port} --tp-size {tensor_parallel}
      --page-size 16 --enable-priority-scheduling --enable-cache-report
      --disaggregation-mode prefill --disaggregation-transfer-backend nixl
      --disaggregation-bootstrap-port {transfer_port}
      --kv-events-config '{"publisher": "zmq", "bind": true, "topic": "kv-events", "buffer_steps": 10000,
      "endpoint": "tcp://127.0.0.1:{events_port}", "replay_endpoint": "tcp://127.0.0.1:{replay_port}"}'
  decode:
    kind: decode
    engine: sglang
    replicas: 2
    device: cuda
    cache_ttl: 0s  # A decode server keeps no prefixes.
    image: lmsysorg/sglang:v1.0.1
    command: >-
      sglang serve --model-path {model} --host 127.0.0.1 --port {port} --tp-size {tensor_parallel}
      --page-size 16 --enable-priority-scheduling --enable-cache-report --incremental-streaming-output
      --disaggregation-mode decode --disaggregation-transfer-backend nixl
edges:
  - gateway -> router -> prefill -> decode
