"""Reads the tensors that a tuned model's layers declare, and has the back end pack them."""

from functools import partial

import torch

from cache.layout import LayerPlace, Places
from engine.kernels.interface import Backend, Linear, Norm, Projection
from engine.kernels.weight import Unpacked, Weight, packable, reordered
from engine.models.adapters.projection import AdaptedProjection, read_factors, role_order
from engine.models.checkpoints.reader import Checkpoint
from engine.models.layers.kind import Floats, Matrix, Tensors
from engine.models.precision import Precision
from engine.models.spec import AdapterSpec, ModelSpec


class Weights:
    """A checkpoint as one stage reads it. It packs the vocabulary's matrices, and has a loader for each other module.

    Nothing is read until it is asked for, so a stage reads only its own weights.
    """

    def __init__(
        self, spec: ModelSpec, checkpoint: Checkpoint, precision: Precision, places: Places, backend: Backend
    ) -> None:
        """`places` are those of the stage's layers, in the order in which they will be loaded."""
        self.spec = spec
        self.checkpoint = checkpoint
        self.precision = precision
        self.backend = backend
        self.places = iter(places)
        self.place_of_layer: dict[int, LayerPlace] = {}  # for the later layers that read its keys and values
        table = f"{spec.stems.embeddings}.weight"
        self._table_name = checkpoint.find(table) or f"model.{table}"
        self._prefix = self._table_name.removesuffix(table)

    def outside_layers(self) -> "ModuleLoader":
        """The loader of the model's own tensors, such as its final norm."""
        return ModuleLoader(self, self._prefix, self.spec.own_tensors(), self.spec.adapters, layer=None, depth=0)

    def layer(self, index: int) -> "ModuleLoader":
        prefix = f"{self._prefix}{self.spec.stems.layers}.{index}."
        tensors = self.spec.layers[index].tensors(self.spec.hidden_size)
        return ModuleLoader(self, prefix, tensors, self.spec.adapters, layer=index, depth=index)

    def draft_head_module(self, stem: str, tensors: Tensors) -> "ModuleLoader":
        """The loader of one of the MTP head's modules.

        These lie outside the layers' prefix, take no adapters, and are quantized like a middle layer.
        """
        norm = next(tensor.name(self.spec.names) for tensor in tensors.values() if isinstance(tensor, Floats))
        norm_name = self.checkpoint.find(stem + norm) or stem + norm
        middle = len(self.spec.layers) // 2
        return ModuleLoader(self, norm_name.removesuffix(norm), tensors, adapters=(), layer=None, depth=middle)

    def vocabulary(self, with_embeddings: bool, with_output: bool) -> tuple[Linear | None, Linear | None]:
        """The embeddings and the output matrix, as far as they are asked for. Tied ones are packed once.

        As in transformers, a stored output matrix that differs from the embeddings wins over a config that ties them.
        """
        embeddings = table = None
        if with_embeddings:
            table = self._read_vocabulary(self._table_name)
            embeddings = self._pack_vocabulary(table)
        if not with_output:
            return embeddings, None
        usual_name = f"{self.spec.stems.head}.weight"
        name = self.checkpoint.find(usual_name)
        if self.spec.tied_head and name is None:
            return embeddings, embeddings or self._pack_vocabulary(self._read_vocabulary(self._table_name))
        output = self._read_vocabulary(name or usual_name)
        if self.spec.tied_head and _are_equal_floats(output, table):
            return embeddings, embeddings
        return embeddings, self._pack_vocabulary(output)

    def packable(self, parts: list[Weight]) -> Weight | list[Weight]:
        """The parts of one matrix in the form that the back end packs: joined, unless their stored types must stay."""
        dtype = getattr(torch, self.precision.dtype)
        keeps_quantized = self.backend.abilities.keeps_quantized
        in_own_16_bit_type = self.precision.dtype == self.spec.dtype != "float32"
        keeps_stored_types = keeps_quantized and self.checkpoint.mixes_floats and in_own_16_bit_type
        if keeps_stored_types and any(isinstance(part, torch.Tensor) and part.dtype != dtype for part in parts):
            return parts
        return packable(parts, dtype, keeps_quantized)

    def _read_vocabulary(self, name: str) -> Weight:
        return self.checkpoint.matrix(name, self.spec.vocab_size, self.spec.hidden_size)

    def _pack_vocabulary(self, matrix: Weight) -> Linear:
        return self.backend.linear(self.packable([matrix]), bits=self.precision.vocabulary_bits)


class ModuleLoader:
    """The `Loader` of one module: a layer, a part of the MTP head, or all that lies outside the layers."""

    def __init__(
        self,
        weights: Weights,
        prefix: str,
        tensors: Tensors,
        adapters: tuple[AdapterSpec, ...],
        layer: int | None,
        depth: int,
    ) -> None:
        """`prefix` starts the names of its tensors. It is quantized like the layer at `depth`."""
        self.backend = weights.backend
        self.places = weights.places
        self.cache_dtype: torch.dtype = getattr(torch, weights.precision.cache_dtype)
        self._weights = weights
        self._spec = weights.spec
        self._checkpoint = weights.checkpoint
        self._dtype: torch.dtype = getattr(torch, weights.precision.dtype)
        self._prefix = prefix
        self._tensors = tensors
        self._adapters = adapters
        self._layer = layer
        self._depth = depth

    def place(self, source: int | None = None) -> LayerPlace:
        if source is None:
            _, place = next(self.places)
        else:
            place = self._weights.place_of_layer[source]
        if self._layer is not None:
            self._weights.place_of_layer[self._layer] = place
        return place

    def matrix(self, key: str) -> Projection:
        declared, names = self._declared(key)
        mixer = self._spec.layers[self._depth].mixer
        factors = [read_factors(adapter, self._layer, key, declared, mixer) for adapter in self._adapters]
        if not any(factors):
            return self._linear(declared, names)
        low_rank = self.backend.low_rank(factors, declared.columns, sum(declared.rows.values()), self._dtype)
        base = self._linear(declared._replace(gate=None), names)  # the activation comes after the adapter
        return AdaptedProjection(self.backend, base, low_rank, declared.gate)

    def table(self, key: str) -> Linear:
        return self._linear(*self._declared(key))

    def stack(self, key: str) -> list[Linear]:
        return self._stack(*self._declared(key))

    def cut(self, key: str, rows: int) -> tuple[list[Linear], list[Linear]]:
        declared, names = self._declared(key)
        [(module, sizes)] = declared.stored(names)
        if not self._tensor_name(module) and self._tensor_name(names["key_up"]):  # MLX has cut it already
            value_rows = sizes[0] // declared.heads - rows
            keys = Matrix({"key_up": declared.columns}, rows, use="heads", experts=declared.heads)
            values = Matrix({"value_up": value_rows}, declared.columns, use="heads", experts=declared.heads)
            return self._stack(keys, names), self._stack(values, names)
        stored = self._checkpoint.matrix(f"{self._prefix}{module}.weight", sum(sizes), declared.columns)
        whole = packable([stored], self._dtype, keeps_quantized=False)
        assert isinstance(whole, torch.Tensor)
        heads = whole.chunk(declared.heads)
        pack = partial(self.backend.linears, len(heads), bits=self._bits(declared))
        return (
            pack(lambda head: Unpacked(heads[head][:rows].T.contiguous())),
            pack(lambda head: Unpacked(heads[head][rows:])),
        )

    def float_matrix(self, *keys: str, bias: str = "") -> Linear:
        weight = torch.cat([rows for rows in map(self.floats, keys) if rows is not None])
        return self.backend.linear(weight, self.floats(bias))

    def floats(self, key: str) -> torch.Tensor | None:
        declared = self._tensors.get(key)
        if not isinstance(declared, Floats):
            return None
        names = self._spec.names_of(declared.role, self._tensor_name)
        return self._read_floats(declared.name(names), *declared.shape)

    def norm(self, key: str) -> Norm | None:
        weight = self.floats(key)
        if weight is None:
            return None
        offset = 0.0 if self._checkpoint.has_norm_offsets else self._spec.norm_offset
        return Norm(weight + offset, self._spec.norm_eps)

    def _declared(self, key: str) -> tuple[Matrix, dict[str, str]]:
        """The matrix that was declared under this key, and the names that this checkpoint has for its roles."""
        declared = self._tensors[key]
        assert isinstance(declared, Matrix)
        first_role = next(iter(declared.rows))
        return declared, self._spec.names_of(first_role, self._tensor_name)

    def _tensor_name(self, module: str) -> str | None:
        """The name of the module's weight, if the checkpoint has it. A stack of experts may be a tensor of its own."""
        for name in (f"{self._prefix}{module}.weight", self._prefix + module):
            if name in self._checkpoint:
                return name
        return None

    def _stack(self, declared: Matrix, names: dict[str, str]) -> list[Linear]:
        read = partial(self._read_matrix, declared, names)
        return self.backend.linears(declared.experts, read, declared.gate, self._bits(declared))

    def _linear(self, declared: Matrix, names: dict[str, str]) -> Linear:
        weight, bias = self._read_matrix(declared, names)
        return self.backend.linear(weight, bias, declared.gate, self._bits(declared), declared.use == "attention_input")

    def _read_matrix(self, declared: Matrix, names: dict[str, str], expert: int | None = None) -> Unpacked:
        """Reads a matrix, or one expert's, from all the modules that hold some of it. It stays on the host."""
        parts: list[Weight] = []
        biases: list[torch.Tensor] = []
        for name, sizes in declared.stored(names):
            part, bias = self._read_part(declared, name, sizes, expert)
            parts.append(part)
            if bias is not None:
                biases.append(bias)
        return Unpacked(self._weights.packable(parts), torch.cat(biases).float() if biases else None)

    def _read_part(
        self, declared: Matrix, name: str, sizes: list[int], expert: int | None
    ) -> tuple[Weight, torch.Tensor | None]:
        """The rows of a matrix that one module holds, role after role, and their bias."""
        in_stack = None if expert is None or "{}" in name else (expert, declared.experts)
        module = name.format(expert)
        rows = sum(sizes)
        tensor = self._tensor_name(module) or f"{self._prefix}{module}.weight"
        is_bare = tensor == self._prefix + module  # a tensor of its own, beside which its bias is another
        transposed = is_bare and name in self._spec.transposed
        part = self._checkpoint.matrix(tensor, rows, declared.columns, in_stack, transposed)
        bias = None
        if declared.bias:
            bias_name = self._prefix + (f"{module}_bias" if is_bare else f"{module}.bias")
            if in_stack:
                bias = self._checkpoint.floats(bias_name, declared.experts, rows)[expert]
            else:
                bias = self._checkpoint.floats(bias_name, rows)
        if name in self._spec.interleaved:
            order = role_order(sizes, declared.heads)
            return reordered(part, order), None if bias is None else bias[order]
        return part, bias

    def _bits(self, declared: Matrix) -> int | None:
        return self._weights.precision.layer_bits(declared.use, self._depth, len(self._spec.layers))

    def _read_floats(self, name: str, *shape: int) -> torch.Tensor:
        stored = self._checkpoint.floats(self._prefix + name, *shape)
        return stored.to(self.backend.torch_device, torch.float32, copy=True)


def _are_equal_floats(one: Weight, other: Weight | None) -> bool:
    return isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor) and torch.equal(one, other)
