"""Inputs that pass every stated limit, and are as deep, wide or long as asked."""


def chain_of_references(length):
    """Each definition's one required property refers to the next."""
    definitions = {
        f"d{at}": {
            "type": "object",
            "properties": {"next": {"$ref": f"#/$defs/d{at + 1}"}},
            "required": ["next"],
        }
        for at in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


def optional_properties(count, prefix="p"):
    return {"type": "object", "properties": {f"{prefix}{at}": {"type": "string"} for at in range(count)}}


def alternating_messages(count, text="two words"):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at in range(count)]


def prose(characters):
    return ("The quick brown fox jumps over the lazy dog. " * (characters // 45 + 1))[:characters]


def chat(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 2} | fields


def under_schema(schema, **fields):
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **fields)
