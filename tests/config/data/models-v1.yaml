# Every key of format version 1, as fitserve 0.1 read it. Later releases must open this file: never edit it.
version: 1

host: 127.0.0.1
port: 8081
api_key: [first, second]
api_key_file: keys.txt
allow_no_key: false
allow_origin: https://chat.example.com
allow_host: [llm.example.com]
max_body_size: 8MiB
sse_keep_alive: 0
shutdown_grace: 5
log_format: json

ram: 16GB
vram: [8GiB, 4GiB]
rpc: 127.0.0.1:50052=8GiB
calibrate: false

threads: 4

models:
  chat:
    model: weights/chat.gguf
    precision: q8_0
    ctx_size: 8192
    gpu_layers: all
    threads: 6
    threads_batch: 8
    batch_size: 1024
    ubatch_size: 256
    parallel: 4
    cont_batching: true
    cpu_moe: false
    n_cpu_moe: 3
    tensor_split: 3,1
    split_mode: layer
    flash_attn: on
    cache_type_k: q8_0
    cache_type_v: q8_0
    cache_ram: 512MiB
    page_from_disk: true
    chat_template: chat.jinja
    speculate: false
    target_gap_ms: 80
  embed:
    model: ./t5.safetensors
    tokenizer: google/flan-t5-small
    pooling: mean
    truncate: true
  rerank: cross-encoder/ms-marco-MiniLM-L6-v2
