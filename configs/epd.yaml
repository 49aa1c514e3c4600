# A vision-language model in three stages: one process encodes images, one computes prompts, and one generates.
# Try it with examples/describe_image.py.
version: 1
model: HuggingFaceTB/SmolVLM-256M-Instruct
nodes:
  # Four tiles and the whole image, so that a laptop answers in seconds. The model's own limit is 1,088 tokens.
  gateway: { kind: gateway, port: 8000, max_image_tokens: 320 }
  router:  { kind: router }
  encode:  { kind: encode, placement: process, embedding_cache: 512MiB }
  prefill: { kind: prefill, placement: process }
  decode:  { kind: decode, placement: process }
edges:
  - gateway -> router -> encode -> prefill -> decode
