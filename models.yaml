# The models that a plain `serve` offers, by the name that clients ask for.
# Any flag may stand beside `model` (ctx_size: 8192, temperature: 0.6, idle_unload: 10m), or at the
# top level (port: 8081). A running server follows changes to your copy of this file.
version: 1

models:
  chat:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
  embed:
    model: sentence-transformers/all-MiniLM-L6-v2
  rerank:
    model: cross-encoder/ms-marco-MiniLM-L6-v2
