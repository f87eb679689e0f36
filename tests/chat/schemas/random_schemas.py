"""Small schemas over a few keys and values, so that their parts often meet and contradict each other."""

KEYS = ["a", "b", "c"]
VALUES = [None, True, 0, 1, 2.5, 7, "", "a", "b", "ab", "abc", [], [1], ["a", 1], {}, {"a": 1}, {"b": "a"}]
PATTERNS = ["^a", "b$", "^[ab]*$", "^(?!a)", "^(?=.*b)[a-c]{1,3}$", "c"]
_TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def random_schema(random):
    """`random` is a `random.Random`."""
    return _node(random, 3) | {"$defs": {"shared": _node(random, 0)}}


def _node(random, depth):
    def same():
        return _node(random, depth - 1) | ({"$ref": "#/$defs/shared"} if random.random() < 0.1 else {})

    def inner():
        return random.choice([{"$ref": "#"}, False, True]) if random.random() < 0.15 else same()

    def keys():
        return random.sample(KEYS, random.randint(1, 2))

    def count():
        return random.randint(0, 3)

    kind = random.choice(_TYPES[:3] + _TYPES[:5] + _TYPES[:1] + _TYPES)
    plain = {
        "object": {"required": keys, "minProperties": count, "maxProperties": count},
        "array": {"minItems": count, "maxItems": count, "uniqueItems": lambda: True},
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: random.choice(PATTERNS)},
        "number": {"minimum": count, "exclusiveMaximum": count},
        "integer": {"exclusiveMinimum": count, "maximum": count, "multipleOf": lambda: 2},
    }.get(kind, {})
    nested = {
        "object": {
            "properties": lambda: {key: inner() for key in keys()},
            "additionalProperties": inner,
            "patternProperties": lambda: {pattern: inner() for pattern in random.sample(PATTERNS, 2)},
            "propertyNames": lambda: random.choice([{"enum": keys()}, {"pattern": random.choice(PATTERNS)}]),
            "dependentRequired": lambda: {key: keys() for key in keys()},
            "dependentSchemas": lambda: {key: same() for key in keys()},
            "unevaluatedProperties": lambda: False,
        },
        "array": {"items": inner, "prefixItems": lambda: [inner(), inner()], "contains": inner},
    }.get(kind, {})
    combiners = dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [same(), same()]) | {"not": same}
    node = {"type": kind} if random.random() < 0.7 else {}
    node |= {word: make() for word, make in plain.items() if random.random() < 0.3}
    if random.random() < 0.1:
        node["enum"] = random.sample(VALUES, 5)
    if depth > 0:
        node |= {word: make() for word, make in nested.items() if random.random() < 0.25}
        node |= {word: make() for word, make in combiners.items() if random.random() < 0.13}
        if random.random() < 0.1:
            node |= {"if": same(), "then": same(), "else": same()}
    return node
