"""How each family of models spells thinking and tool calls. Templates, parser and grammars all read these."""
