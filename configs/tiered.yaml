# Two workers that keep what their pools evict in host memory and on disk, and take prefixes from each other.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  decode:
    kind: decode
    replicas: 2
    placement: process
    kv_cache: 256MiB
    host_cache: 1GiB
    disk_cache: 4GiB
    disk_cache_dir: ~/.cache/dynamo/kv
    # A bucket that all workers share. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY too.
    # object_cache: 100GiB
    # object_cache_url: http://127.0.0.1:8333/kv
edges:
  - gateway -> router -> decode
