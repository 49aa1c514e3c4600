# Two TensorRT-LLM servers, each launched on a GPU of its own. They publish no KV events that the router follows, so it
# predicts what each has cached. This graph has not been run against the real server.
version: 1
model: Qwen/Qwen3-8B
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  decode:
    kind: decode
    engine: trtllm
    replicas: 2
    device: cuda
    block_size: 32
    image: nvidia/tensorrt-llm/release:1.2.1  # Put the registry that you pull it from in front.
    command: trtllm-serve serve {model} --host 127.0.0.1 --port {port} --tp_size {tensor_parallel}
edges:
  - gateway -> router -> decode
