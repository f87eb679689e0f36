"""Which of the tests apply, and how fitserve means to differ. docs/moving-in.md explains each to users."""

# The other files test features that we lack, such as the router, MCP, speech and saved slots.
FILES = (
    "basic", "chat_completion", "compat_anthropic", "compat_oai_responses", "completion", "ctx_shift",
    "embedding", "ignore_eos", "infill", "rerank", "security", "sleep", "template", "tokenize", "tool_call",
)  # fmt: skip

# Tests that are not run, by their names.
LACKING = {
    "Addresses beyond loopback": "multiple_addresses|allows_same_origin|network_bind",
    "Built-in tools and the CORS proxy": "test_tools_|cors_proxy|defaults_to_localhost",
    "Pictures": "vision|media_file|image",
}

# Assertions that fail, by the test's name and the assertion's text.
MEANT = {
    "The words of their own model": r"match_regex\(",
}
