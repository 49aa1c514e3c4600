# Two vLLM servers, each launched on a GPU of its own. Their KV events tell the router what each has cached.
# For servers that run already, replace `command`, `device` and `replicas` with `urls: [http://HOST:8000, ...]`.
version: 1
model: Qwen/Qwen3-8B
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  decode:
    kind: decode
    engine: vllm
    replicas: 2
    device: cuda
    image: vllm/vllm-openai:v0.36.0
    # vLLM binds its publisher only to an address with * or ::, and this one is loopback.
    command: >-
      vllm serve {model} --host 127.0.0.1 --port {port} --tensor-parallel-size {tensor_parallel}
      --scheduling-policy priority --enable-prompt-tokens-details
      --kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq",
      "endpoint": "tcp://[::ffff:127.0.0.1]:{events_port}", "replay_endpoint": "tcp://127.0.0.1:{replay_port}"}'
edges:
  - gateway -> router -> decode
