"""Templates, reply formats, the reply parser and grammars."""
