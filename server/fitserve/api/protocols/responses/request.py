"""A Responses request, and the conversation that it means."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fitserve.api.generation.fields import GenerationRequest, MaxTokens, TopLogprobs
from fitserve.api.generation.run import GenerationParams
from fitserve.api.protocols.output_formats import ResponseFormat
from fitserve.api.protocols.responses.items import STATELESS, Item, ToolsItem, messages_of
from fitserve.api.protocols.responses.toolbox import ResponseTool, Toolbox, flat_name
from fitserve.api.protocols.tools import History, ReasoningOptions, Tools, only_allowed
from fitserve.api.wire import Items, Json, Name, Schema, Wire, unsupported
from fitserve.chat.conversation import Conversation, Message, NamedTool, Tool, ToolChoice
from fitserve.core.request import Sampling
from fitserve.core.serving import ServedModel

_ECHOED = {"tools", "tool_choice", "text", "reasoning"}


class ChosenTool(Wire):
    type: Literal["function", "custom"]
    name: Name
    namespace: str | None = None


class AllowedTools(Wire):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[ChosenTool]


class TextFormat(ResponseFormat):
    name: str | None = None


class TextOptions(Wire):
    format: TextFormat = Field(default_factory=lambda: TextFormat.model_validate({"type": "text"}))


class ResponsesRequest(GenerationRequest):
    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GenerationRequest.refused,
        "background": (False,),
        "context_management": ([],),
        "moderation": (),
        "prompt": (),
        "response_format": (),
        "truncation": ("disabled",),
    }

    input: str | History[Item]
    instructions: str | None = None
    max_output_tokens: MaxTokens = None
    tools: Tools[ResponseTool] = Field(default_factory=list)
    tool_choice: (
        Literal["auto", "none", "required"]
        | Annotated[ChosenTool | AllowedTools, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: Items[str] = Field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: Schema = Field(default_factory=dict)
    chat_template_kwargs: Schema = Field(default_factory=dict)
    previous_response_id: str | None = Field(None, description="Refused: nothing is stored.")
    conversation_: str | Json | None = Field(None, alias="conversation", description="Refused likewise.")

    def params(self, model: ServedModel) -> GenerationParams:
        wants_logprobs = self.top_logprobs > 0 or "message.output_text.logprobs" in self.include
        top_logprobs = self.top_logprobs if wants_logprobs else None
        return GenerationParams(self.sampling(model), self.max_output_tokens, top_logprobs=top_logprobs)

    def toolbox(self) -> Toolbox:
        items = [] if isinstance(self.input, str) else self.input
        added = [tool for item in items if isinstance(item, ToolsItem) for tool in item.tools]
        return Toolbox([*self.tools, *added])

    def conversation(self, toolbox: Toolbox) -> Conversation:
        if self.previous_response_id or self.conversation_:
            raise unsupported("conversation" if self.conversation_ else "previous_response_id", STATELESS)
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += [Message("user", self.input)] if isinstance(self.input, str) else messages_of(self.input)
        tools, tool_choice = self._chosen(toolbox.tools)
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            output=self.text.format.output("text.format"),
            output_param="text.format",
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )

    def echoed(self, sampling: Sampling) -> Json:
        """The settings that a response repeats."""
        return self.model_dump(include=_ECHOED, by_alias=True, exclude_none=True) | {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_logprobs": self.top_logprobs,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
        }

    def _chosen(self, tools: list[Tool]) -> tuple[list[Tool], ToolChoice]:
        match self.tool_choice:
            case ChosenTool(name=name, namespace=namespace):
                return tools, NamedTool(flat_name(name, namespace))
            case AllowedTools(mode=allowed_mode, tools=allowed):
                names = {flat_name(tool.name, tool.namespace) for tool in allowed}
                return only_allowed(tools, names), allowed_mode
            case mode:
                return tools, mode
