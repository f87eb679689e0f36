"""From a reply's tokens to events: text, reasoning and tool calls."""
