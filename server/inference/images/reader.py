"""Checks a conversation's images against the model and the limits. One that passes decodes in the worker too."""

import asyncio
import hashlib
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from PIL import UnidentifiedImageError

from config.settings import Settings
from engine.models.vision.picture import as_seen, open_picture
from server.background import in_thread
from server.errors import ApiError
from server.inference.images.fetching import Fetcher, ImageError, is_inline, read_inline
from server.text.conversation import Conversation, ImageSource, left_out
from server.text.image_marks import MARK, mark
from server.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from engine.models.vision.tower import ImageLayout, ImageSupport, Tower

_REMEMBERED = 4096  # files, so that a later turn need not decode them again
_decoder = ThreadPoolExecutor(1, "image")  # one at a time, since a small file can take hundreds of megabytes


class Picture(NamedTuple):
    data: bytes
    digest: bytes  # of its pixels
    layout: "ImageLayout"


class ImageReader:
    def __init__(self, settings: Settings, tokenizer: Tokenizer, images: "ImageSupport") -> None:
        self._settings = settings
        self._tower = images.tower
        self._refusal = images.refusal or ""
        self._spell = tokenizer.piece
        self._fetcher = Fetcher(settings)
        self._known: OrderedDict[tuple[str, bytes], tuple[bytes, int, int]] = OrderedDict()

    async def read(self, conversation: Conversation, tenant: str) -> tuple[Conversation, dict[int, Picture]]:
        """By the numbers of their marks. A tool's image that cannot be read becomes a note that says why."""
        used = (int(number) for each in conversation.messages for number in MARK.findall(each.content))
        sources = {number: conversation.images[number] for number in used}
        if self._tower and len(sources) > (most := self._settings.limit_mm_per_prompt):
            message = f"The request holds {len(sources)} images, but may hold at most {most} (limit-mm-per-prompt)."
            raise ApiError(400, message, list(sources.values())[most].param, "too_many_images")
        pictures: dict[int, Picture] = {}
        notes: dict[int, str] = {}
        fetched = 0
        for number, source in sources.items():
            if self._tower is None:
                notes[number] = self._refuse(source)
                continue
            try:
                if not source.url:
                    raise ImageError("it has neither a URL nor data")
                if is_inline(source.url):
                    data = await in_thread(read_inline, source.url)
                else:
                    fetched += len(data := await self._fetcher.fetch(source.url, fetched))
                checking = _decoder.submit(self._check, self._tower, data, tenant)
                pictures[number] = await asyncio.wrap_future(checking)
            except ImageError as error:
                if not source.in_result:
                    message = f"The image {source.param!r} cannot be read: {error}."
                    raise ApiError(400, message, source.param, "invalid_image") from None
                notes[number] = left_out("An image", str(error))
        return _with_notes(conversation, notes) if notes else conversation, pictures

    def _refuse(self, source: ImageSource) -> str:
        if source.in_result:
            return left_out("An image")
        message = f"Content of type {source.kind!r} is not supported by this server. {self._refusal}"
        raise ApiError(400, message, source.param, "unsupported_parameter")

    def _check(self, tower: "Tower", data: bytes, tenant: str) -> Picture:
        key = tenant, hashlib.sha256(data).digest()  # by tenant, or its speed would tell what others have sent
        digest, width, height = self._known[key] = self._known.get(key) or self._decode(data)
        self._known.move_to_end(key)
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        try:
            return Picture(data, digest, tower.layout(width, height, self._spell))
        except (ValueError, ZeroDivisionError):
            raise ImageError(f"it is {width} by {height} pixels, which is too narrow for this model") from None

    def _decode(self, data: bytes) -> tuple[bytes, int, int]:
        most = self._settings.max_image_pixels
        try:
            opened = open_picture(data)
            if opened.width * opened.height > most:
                size = f"{opened.width} by {opened.height}"
                raise ImageError(f"it is {size} pixels, and an image may have at most {most} (max-image-pixels)")
            picture = as_seen(opened)
        except ImageError:
            raise
        except UnidentifiedImageError:
            raise ImageError("it is not a PNG, JPEG, WebP or GIF file") from None
        except Exception as error:
            raise ImageError(f"it is damaged ({str(error)[:100] or type(error).__name__})") from None
        return hashlib.sha256(b"%d %d " % picture.size + picture.tobytes()).digest(), *picture.size


def _with_notes(conversation: Conversation, notes: dict[int, str]) -> Conversation:
    """Each on a line of its own."""

    def noted(text: str) -> str:
        lines = [""]
        for place, piece in enumerate(MARK.split(text)):
            if place % 2 and int(piece) in notes:
                lines += [notes[int(piece)], ""]
            else:
                lines[-1] += mark(int(piece)) if place % 2 else piece
        return "\n".join(filter(None, lines))

    messages = [replace(each, content=noted(each.content)) for each in conversation.messages]
    return replace(conversation, messages=messages, passed_over=(*conversation.passed_over, "image"))
