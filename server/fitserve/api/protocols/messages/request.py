"""A Messages request, and the conversation that it means."""

import re
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from fitserve.api.generation.fields import GenerationRequest, MaxTokens, Stops
from fitserve.api.protocols.content import Content, text_of
from fitserve.api.protocols.messages.blocks import Turn
from fitserve.api.protocols.output_formats import ResponseFormat
from fitserve.api.protocols.tools import Effort, History, Tools, warn_of_hosted
from fitserve.api.wire import Name, Schema, Wire
from fitserve.chat.conversation import Conversation, Message, NamedTool, Tool, ToolChoice

# Claude Code starts its system prompt with this line. It changes with every request, so nothing after it
# could be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class AnthropicTool(Wire):
    type: str = "custom"
    name: Name | None = None
    description: str = ""
    input_schema: Schema | None = None
    strict: bool = False

    @model_validator(mode="after")
    def _own_tools_have_names(self) -> Self:
        if self.type == "custom" and self.name is None:
            raise ValueError("needs a name")
        return self


class AnthropicToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(self.name)
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Wire):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"


class OutputConfig(Wire):
    effort: Effort = "medium"
    format: ResponseFormat | None = None


class MessagesRequest(GenerationRequest):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationRequest.refused,
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": (),
        "thread": (),
    }

    messages: History[Turn]
    system: Content = ""
    max_tokens: MaxTokens = None
    stop_sequences: Stops = Field(default_factory=list)
    tools: Tools[AnthropicTool] = Field(default_factory=list)
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = Field(
        None, description="The older place of `output_config.format`."
    )
    chat_template_kwargs: Schema = Field(default_factory=dict)

    def conversation(self) -> Conversation:
        system = _BILLING_LINE.sub("", text_of(self.system, "system"))
        messages = [Message("system", system)] if system else []
        for index, turn in enumerate(self.messages):
            messages += turn.messages(f"messages[{index}].content")
        warn_of_hosted([tool.type for tool in self.tools if tool.type != "custom"])
        output_format = self.output_config.format or self.output_format
        return Conversation(
            messages=messages,
            tools=[
                Tool(tool.name or "", tool.description, tool.input_schema, tool.strict)
                for tool in self.tools
                if tool.type == "custom"
            ],
            tool_choice=self.tool_choice.choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            output=output_format.output("output_config.format") if output_format else None,
            output_param="output_config.format",
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort="none" if self.thinking.type == "disabled" else self.output_config.effort,
        )
