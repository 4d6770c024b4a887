"""Puts images' tokens into a rendered prompt, and finds them again once it is tokenized."""

from collections.abc import Mapping, Sequence
from itertools import groupby, islice

from engine.messages import Image
from engine.models.spec import VisionSpec
from server.errors import ApiError
from server.inference.images.reader import Picture
from server.text.image_marks import MARK


def with_image_tokens(rendered: str, pictures: Mapping[int, Picture], param: str) -> tuple[str, list[Picture]]:
    """Also gives the pictures in the prompt's order."""
    numbers = list(map(int, MARK.findall(rendered)))
    if pictures.keys() - set(numbers):
        raise ApiError(400, "The model's chat template leaves out a message that holds an image.", param)
    return MARK.sub(lambda found: pictures[int(found[1])].layout.text, rendered), [pictures[each] for each in numbers]


def locate(tokens: list[int], pictures: Sequence[Picture], spec: VisionSpec, param: str) -> tuple[Image, ...]:
    if tokens.count(spec.image_token) != sum(each.layout.tokens for each in pictures):
        raise ApiError(400, "The prompt holds the model's token for images where there is no image.", param)
    positions, images = (position for position, token in enumerate(tokens) if token == spec.image_token), []
    for data, digest, layout in pictures:
        stretches = groupby(enumerate(islice(positions, layout.tokens)), lambda pair: pair[1] - pair[0])
        runs = [[position for _, position in stretch] for _, stretch in stretches]
        images.append(Image(data, digest, tuple((run[0], run[-1] + 1) for run in runs), spec.together, layout.grid))
    return tuple(images)
