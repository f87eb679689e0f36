"""Ollama's API, under `/api`."""

from fitserve.api.generation.lines import LineStream
from fitserve.api.protocol import Post, WireProtocol
from fitserve.api.protocols.ollama import embedding, generation, models
from fitserve.api.protocols.ollama.reply import error_body
from fitserve.api.protocols.ollama.request import OllamaChat, OllamaGenerate

_ROUTES = (
    Post(
        "/api/chat",
        "Chat, as Ollama's",
        "generate",
        OllamaChat,
        generation.chat,
        without_model=generation.load_or_unload,
    ),
    Post(
        "/api/generate",
        "Answer or continue a prompt, as Ollama's",
        "generate",
        OllamaGenerate,
        generation.generate,
        without_model=generation.load_or_unload,
    ),
    Post("/api/embed", "Embeddings, as Ollama's", "embed", embedding.OllamaEmbed, embedding.embed_all),
    Post(
        "/api/embeddings",
        "One embedding, as Ollama's older route",
        "embed",
        embedding.OllamaEmbedOne,
        embedding.embed_one,
    ),
    Post(
        "/api/show",
        "A model's details and capabilities",
        None,
        models.OllamaShow,
        None,
        without_model=models.show,
    ),
)
PROTOCOL = WireProtocol(_ROUTES, ("/api/",), LineStream, error_body, install=models.install_listings)
