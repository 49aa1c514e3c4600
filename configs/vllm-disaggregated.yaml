# One vLLM server computes prompts, and two others pull the KV cache from it over NIXL and generate. Each has a GPU.
# This graph has not been run on GPUs.
version: 1
model: Qwen/Qwen3-8B
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  prefill:
    kind: prefill
    engine: vllm
    device: cuda
    image: vllm/vllm-openai:v0.36.0
    command: >-
      env VLLM_NIXL_SIDE_CHANNEL_HOST={host} VLLM_NIXL_SIDE_CHANNEL_PORT={transfer_port}
      vllm serve {model} --host 127.0.0.1 --port {port} --tensor-parallel-size {tensor_parallel}
      --scheduling-policy priority --enable-prompt-tokens-details
      --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
      --kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq",
      "endpoint": "tcp://[::ffff:127.0.0.1]:{events_port}", "replay_endpoint": "tcp://127.0.0.1:{replay_port}"}'
  decode:
    kind: decode
    engine: vllm
    replicas: 2
    device: cuda
    image: vllm/vllm-openai:v0.36.0
    command: >-
      env VLLM_NIXL_SIDE_CHANNEL_HOST={host} VLLM_NIXL_SIDE_CHANNEL_PORT={transfer_port}
      vllm serve {model} --host 127.0.0.1 --port {port} --tensor-parallel-size {tensor_parallel}
      --scheduling-policy priority --enable-prompt-tokens-details
      --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
      --kv-events-config '{"enable_kv_cache_events": true, "publisher": "zmq",
      "endpoint": "tcp://[::ffff:127.0.0.1]:{events_port}", "replay_endpoint": "tcp://127.0.0.1:{replay_port}"}'
edges:
  - gateway -> router -> prefill -> decode
