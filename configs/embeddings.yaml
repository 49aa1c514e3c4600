# A chat model, and beside it an encode node that serves /v1/embeddings.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  decode:  { kind: decode }
  encode:  { kind: encode, model: sentence-transformers/all-MiniLM-L6-v2 }
edges:
  - gateway -> router -> decode
  - gateway -> encode
