"""A tensor as a 2-D image: `[height, width]` has one channel, and `[height, width, 4]` has four."""

from typing import Any

import numpy as np
import pyopencl as cl

from kernel_cache.errors import ArgumentError
from kernel_cache.pack.argument import Argument

_CHANNEL_TYPES = {"float32": "FLOAT", "float16": "HALF_FLOAT", "int32": "SIGNED_INT32", "uint32": "UNSIGNED_INT32"}


def new_image(queue: Any, argument: Argument, shape: tuple[int, ...]) -> Any:
    most = (queue.device.image2d_max_height, queue.device.image2d_max_width) if queue.device.image_support else (0, 0)
    if (
        len(shape) != len(argument.shape)
        or shape[2:] not in ((), (4,))
        or not all(0 < size <= limit for size, limit in zip(shape, most, strict=False))
    ):
        limit = f"an image of 1 to {list(most)} pixels"
        raise ArgumentError(f"argument {argument.name!r} has shape {list(shape)}, and is {limit}")
    return cl.create_image(queue.context, cl.mem_flags.READ_WRITE, _format(argument), shape[1::-1])


def image_shape(queue: Any, argument: Argument, image: Any) -> tuple[int, ...]:
    if image.context != queue.context or image.type != cl.mem_object_type.IMAGE2D or image.format != _format(argument):
        raise ArgumentError(f"argument {argument.name!r} must be a 2-D image of this context, with {_format(argument)}")
    return (image.height, image.width, 4)[: len(argument.shape)]


def copy_image(queue: Any, target: Any, source: Any) -> None:
    array = target if isinstance(target, np.ndarray) else source
    cl.enqueue_copy(queue, target, source, origin=(0, 0), region=array.shape[1::-1])


def _format(argument: Argument) -> Any:
    order = cl.channel_order.RGBA if len(argument.shape) == 3 else cl.channel_order.R
    return cl.ImageFormat(order, getattr(cl.channel_type, _CHANNEL_TYPES[argument.dtype]))
