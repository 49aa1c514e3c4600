# Images and videos from the diffusers example. Start it in the checkout's folder, with the packages that the example
# names.
version: 1
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
nodes:
  gateway: { kind: gateway, port: 8000 }
  diffusion:
    kind: diffusion
    command: python3 examples/diffusers_server.py {model} --port {port}
edges:
  - gateway -> diffusion
