# Two llama.cpp servers behind the router. `model` gives the tokenizer and the chat template, and the GGUF file must be
# of the same model.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  decode:
    kind: decode
    engine: llamacpp
    replicas: 2
    device: cpu
    command: llama-server --model model.gguf --port {port} --threads {threads} --parallel 4 --ctx-size 16384
edges:
  - gateway -> router -> decode
