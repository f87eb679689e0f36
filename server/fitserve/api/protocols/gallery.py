"""A request's pictures. In its messages each leaves a mark, whose place it takes in the prompt."""

import re
from collections.abc import Iterable, Sequence

from fitserve.api.protocols.content import Content, placeholder, text_only
from fitserve.chat.templates.pictures import new_mark
from fitserve.core.errors import RequestError
from fitserve.limits.pictures import Attachment

# Base64 holds no colon, and no dot as a file's name does.
_ELSEWHERE = re.compile(r"(?!data:)[^:.]{0,2048}[:.]", re.IGNORECASE)


class Gallery:
    """What a model cannot be shown is refused in the newest turn, and elsewhere becomes a placeholder."""

    def __init__(self, sees: bool) -> None:
        self._sees = sees
        self.pictures: dict[str, Attachment] = {}

    def text(self, content: Content, param: str, *, is_newest: bool = False) -> str:
        if isinstance(content, str):
            return content
        return self.joined(
            self.attachment(part.type, part.picture, f"{param}[{at}]", is_newest=is_newest)
            if part.text is None
            else part.text
            for at, part in enumerate(content)
        )

    def attachment(self, kind: str, picture: str | None, param: str, *, is_newest: bool = False) -> str:
        """The text that stands for it. `picture` is None for another kind of attachment."""
        if is_newest:
            self._check(kind, picture, param)
        if picture and self._can_show(picture):
            mark = new_mark()
            self.pictures[mark] = Attachment(picture, param, is_newest)
            return mark
        return placeholder(kind, sees=self._sees)

    def check(self, content: Content, param: str) -> None:
        """For a turn that turns out to be the newest after its text was made."""
        for at, part in enumerate(() if isinstance(content, str) else content):
            if part.text is None:
                self._check(part.type, part.picture, f"{param}[{at}]")
        for mark, attachment in self.pictures.items():
            if attachment.param.startswith(f"{param}["):
                self.pictures[mark] = attachment._replace(is_newest=True)

    def each(self, pictures: Sequence[str], param: str, *, is_newest: bool = False) -> list[str]:
        """For a list of nothing but pictures."""
        return [
            self.attachment("image", picture, f"{param}[{at}]", is_newest=is_newest)
            for at, picture in enumerate(pictures)
        ]

    def joined(self, texts: Iterable[str]) -> str:
        """A line each, except that nothing is put round a picture: its model has its own way."""
        pieces: list[str] = []
        for text in texts:
            if pieces and text not in self.pictures and pieces[-1] not in self.pictures:
                pieces.append("\n")
            pieces.append(text)
        return "".join(pieces)

    def _can_show(self, picture: str) -> bool:
        return self._sees and not _ELSEWHERE.match(picture)

    def _check(self, kind: str, picture: str | None, param: str) -> None:
        if not self._sees:
            raise text_only(kind, param)
        if picture is None:
            cause = f"is of type {kind[:100]!r}, but the model reads only text and pictures."
        elif not (picture and self._can_show(picture)):
            cause = "must hold the picture itself, in base64: the server fetches no URL and opens no file."
        else:
            return
        raise RequestError(f"{param} {cause}", param, "unsupported_content")
