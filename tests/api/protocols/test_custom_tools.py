from fitserve.api.protocols.responses.toolbox import CustomTool
from tests.chat.small_templates import TEMPLATES
from tests.support.scripted_chat import ScriptedChat


def test_a_regex_holds_for_the_whole_input():
    form = {"type": "grammar", "syntax": "regex", "definition": r"\d+|on"}
    tool = CustomTool.model_validate({"type": "custom", "name": "set", "format": form}).tool()
    chat = ScriptedChat(TEMPLATES["hermes"])
    prepared = chat.prepare(tools=[tool], tool_choice="required")
    call = '<tool_call>\n{"name": "set", "arguments": {"input": "%s"}}\n</tool_call>'
    assert [chat.permits(prepared, call % text) for text in ("12", "on", "12 on")] == [True, True, False]
