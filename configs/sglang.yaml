# Two SGLang servers, each launched on a GPU of its own. Their KV events tell the router what each has cached.
# For servers that run already, replace `command`, `device` and `replicas` with `urls: [http://HOST:30000, ...]`.
version: 1
model: Qwen/Qwen3-8B
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  decode:
    kind: decode
    engine: sglang
    replicas: 2
    device: cuda
    image: lmsysorg/sglang:v1.0.1
    command: >-
      sglang serve --model-path {model} --host 127.0.0.1 --port {port} --tp-size {tensor_parallel}
      --page-size 16 --enable-priority-scheduling --enable-cache-report --incremental-streaming-output
      --kv-events-config '{"publisher": "zmq", "bind": true, "topic": "kv-events", "buffer_steps": 10000,
      "endpoint": "tcp://127.0.0.1:{events_port}", "replay_endpoint": "tcp://127.0.0.1:{replay_port}"}'
edges:
  - gateway -> router -> decode
