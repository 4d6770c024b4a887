"""A few steps of one mixer, with a model's own heads and types, so that these are the kernels that will serve."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from cache.layout import LayerPlace, RecurrentKind, RollingKind, lay_out
from cache.paged import BlockTables, PagedCache
from cache.pool import BlockPool
from cache.storage import SlabStorage
from engine.kernels.batch import Batch, Span
from engine.kernels.interface import AttentionLayer, Backend, ConvLayer, Norm, RecurrentLayer
from engine.models.layers.attention import Attention
from engine.models.layers.latent_attention import LatentAttention
from engine.models.layers.recurrent import GatedDelta, Mamba2
from engine.models.layers.short_convolution import ShortConvolution
from engine.models.precision import Precision
from engine.startup.checks.rows import SIZE, Outputs, randoms

Mixer = Attention | LatentAttention | ShortConvolution | GatedDelta | Mamba2
Steps = list[list[tuple[int, int, int]]]  # of each, every sequence's number, start and width
_ROLLBACK, _PLACE = 2, LayerPlace(0, 0)


class Built(NamedTuple):
    inputs: int
    outputs: int
    rotated: int
    run: Callable[[torch.Tensor, torch.Tensor, Batch], torch.Tensor]  # of rows and RoPE's table


def take_steps(backend: Backend, mixer: Mixer, precision: Precision, steps: Steps, replay: bool) -> Outputs:
    """Attention may skip ahead, over blocks of zeros."""
    random, device, dtype = randoms(), backend.torch_device, getattr(torch, precision.dtype)
    layout = lay_out(mixer.cache(SIZE, precision, _ROLLBACK), 512, 512)
    storage = SlabStorage(layout.block_bytes, device=device)
    cache, sequences = PagedCache(layout, BlockPool(None, 5, storage)), dict[int, BlockTables]()
    built = build(backend, mixer, precision, _ROLLBACK)
    into = backend.linear((random(built.inputs, SIZE) / 7).to(dtype), for_attention=isinstance(mixer, Attention))
    out = backend.linear((random(SIZE, built.outputs) * built.outputs**-0.5).to(dtype))
    frequencies = (0.9 ** torch.arange(built.rotated // 2)).to(device)

    def layers(batch: Batch, inputs: list[torch.Tensor]) -> torch.Tensor:
        x, rotation = inputs
        return x.copy_(out(built.run(into(x), rotation, batch)))

    through, outputs = backend.replayed(layers) if replay else layers, {}
    for number, step in enumerate(steps, 1):
        for which, start, width in step:
            if which not in sequences:
                cache.open(sequences.setdefault(which, BlockTables()), [], 0)
            if not cache.extend(sequences[which], start, start + width, [], insist=True):
                raise MemoryError("there is no room for a few blocks")
        spans = [Span([0] * width, start, [sequences[which].groups[0].view()]) for which, start, width in step]
        batch = Batch(spans, storage)
        inputs = [random(len(batch.tokens), SIZE).to(device), backend.rotation(batch.positions, frequencies, 1.0)]
        outputs[f"step {number} of {mixer.label}"] = through(batch, inputs).clone()
        for which, start, width in step:
            cache.commit(sequences[which], [which] * (start + width), start + width)
    return outputs


def build(backend: Backend, mixer: Mixer, precision: Precision, rollback: int, hidden: int = SIZE) -> Built:
    """With random weights, at the start of the first group's blocks."""
    generate, [kind] = randoms(), mixer.cache(hidden, precision, rollback)

    def random(*shape: int) -> torch.Tensor:
        return generate(*shape).to(backend.torch_device)

    if isinstance(mixer, Attention | LatentAttention):
        return _attention(backend, mixer, getattr(torch, precision.cache_dtype), random)
    if isinstance(mixer, ShortConvolution):
        assert isinstance(kind, RollingKind)
        conv = ConvLayer(random(mixer.taps, hidden), random(hidden) if mixer.bias else None, kind, _PLACE)
        return Built(3 * hidden, hidden, 2, lambda x, _, batch: backend.short_conv(x, conv, batch))
    assert isinstance(kind, RecurrentKind)
    shape, heads = mixer.shape, mixer.shape.value_heads
    taps, bias = random(shape.taps, shape.channels) / 2, random(shape.channels) if mixer.taps_bias else None
    rates, skip, norm = -random(heads).abs(), None if shape.delta else random(heads), 1 + random(shape.values) / 4
    layer = RecurrentLayer(shape, _PLACE, rollback, taps, bias, rates, random(heads), skip, Norm(norm, 1e-5))
    return Built(shape.input_floats + shape.values, shape.values, 2, lambda x, _, batch: backend.recur(x, layer, batch))


def _attention(
    backend: Backend, own: Attention | LatentAttention, cache: torch.dtype, random: Callable[..., torch.Tensor]
) -> Built:
    heads, size = own.heads, own.head_size
    if isinstance(own, LatentAttention):
        norm = Norm(1 + random(own.latent) / 4, 1e-5)
        layer = AttentionLayer(heads, 1, size, size**-0.5, cache, _PLACE, key_norm=norm, projected=0, latent=own.latent)

        def latent(rows: torch.Tensor, rotation: torch.Tensor, batch: Batch) -> torch.Tensor:
            backend.rope_and_store(rows[:, :size].contiguous(), rotation, layer, batch)
            return backend.attention(rows[:, size:].contiguous(), layer, batch)

        return Built((1 + heads) * size, heads * own.latent, own.rope.dims, latent)
    norm, projected = Norm(1 + random(size) / 4, 1e-5), 1 if own.keys_as_values else 2
    layer = AttentionLayer(
        *(heads, own.kv_heads, size, size**-0.5, cache, _PLACE, None, own.softcap),
        query_norm=norm if own.head_norms else None,
        key_norm=norm if own.head_norms else None,
        gated=own.gated,
        projected=projected,
        value_norm=norm if own.value_norm else None,
        sinks=random(heads) if own.sinks else None,
    )

    def attend(qkv: torch.Tensor, rotation: torch.Tensor, batch: Batch) -> torch.Tensor:
        backend.rope_and_store(qkv, rotation, layer, batch)
        return backend.attention(qkv, layer, batch)

    inputs = (heads * (1 + own.gated) + projected * own.kv_heads) * size
    return Built(inputs, heads * size, own.rope.dims if own.rope else size // 2 * 2, attend)
