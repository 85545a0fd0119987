"""The file formats of action=export. A writer gives the file's bytes, and the function that loading them gives."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relode.models.relu import ReluNet

# The last version in which onnxruntime has every operator that the fields need in float64, and its file format.
OPSET, IR_VERSION = 18, 8
# More rows than any memory holds. PyTorch 2.6 cannot trace a slice of a batch that has no bound.
LARGEST_BATCH = 2**40

Tensors = tuple[Tensor, ...]
Written = tuple[bytes, Callable[..., Tensors]]


class Names(NamedTuple):
    inputs: list[str]
    outputs: list[str]


def write_program(model: nn.Module, examples: Tensors, names: Names, description: str) -> Written:
    program, file = _traced(model, examples), io.BytesIO()
    torch.export.save(program, file, extra_files={"relode.json": description})
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda *inputs: as_tensors(loaded(*inputs))


def write_onnx(model: nn.Module, examples: Tensors, names: Names, description: str) -> Written:
    import onnxruntime

    proto = (
        _relu_graph(model, *examples)
        if isinstance(model, ReluNet)
        else _translated(_traced(model, examples), *names)
    )
    proto.metadata_props.add(key="relode", value=description)
    content, options = proto.SerializeToString(), onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(*inputs: Tensor) -> Tensors:
        feed = dict(zip(names.inputs, map(Tensor.numpy, inputs), strict=True))
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return content, run


def as_tensors(result: Tensor | Tensors) -> Tensors:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _traced(model: nn.Module, examples: Tensors) -> torch.export.ExportedProgram:
    batch = torch.export.Dim("batch", max=LARGEST_BATCH)
    shapes = tuple({0: batch} if example.ndim else None for example in examples)
    program = torch.export.export(model, examples, dynamic_shapes=shapes, strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the paths of this installation
    return program


def _relu_graph(model: ReluNet, example: Tensor) -> Any:
    """Written directly, since tracing and translating a thousand layers takes half a minute."""
    from onnx import helper, numpy_helper

    constants = dict(model.net.state_dict())
    constants |= zip(("lower", "upper", "nan"), example.new_tensor([*model.interval, np.nan]), strict=True)
    nodes, last = [], "input"
    for name, layer in model.net.named_children():
        if isinstance(layer, nn.Linear):
            nodes.append(helper.make_node("Gemm", [last, f"{name}.weight", f"{name}.bias"], [name], transB=1))
        else:
            nodes.append(helper.make_node("Relu", [last], [name]))
        last = name
    nodes += [
        helper.make_node("GreaterOrEqual", ["input", "lower"], ["above"]),
        helper.make_node("LessOrEqual", ["input", "upper"], ["below"]),
        helper.make_node("And", ["above", "below"], ["inside"]),
        helper.make_node("Where", ["inside", last, "nan"], ["output"]),
    ]
    kind = helper.np_dtype_to_tensor_dtype(example.numpy().dtype)
    first, final = ([helper.make_tensor_value_info(name, kind, ["batch", 1])] for name in ("input", "output"))
    tensors = [numpy_helper.from_array(values.numpy(), name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "relu_net", first, final, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def _translated(program: torch.export.ExportedProgram, inputs: list[str], outputs: list[str]) -> Any:
    converted: Any = torch.onnx.export(
        program,
        input_names=inputs,
        output_names=outputs,
        opset_version=OPSET,
        custom_translation_table=_exact_scalars(),
        optimize=False,  # runtimes fold the constants themselves
        verbose=False,
    )
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    proto = converted.model_proto
    for value in (*proto.graph.input, *proto.graph.output):
        for axis in value.type.tensor_type.shape.dim[:1]:
            axis.dim_param = "batch"
    return proto


def _exact_scalars() -> dict[Any, Any]:
    """PyTorch's own translations round a Python number, such as a step size, to float32."""
    import onnxscript

    op: Any = onnxscript.opset18

    def scalar(
        value: Any, dtype: int = 1, layout: str = "", device: str = "", pin_memory: bool = False
    ) -> Any:
        if np.isscalar(value):
            value = op.Constant(value=onnxscript.ir.tensor(np.array(value)))
        return op.Cast(value, to=dtype)

    def add(first: Any, second: Any, alpha: float = 1.0) -> Any:
        second = scalar(second, first.dtype) if np.isscalar(second) else second
        return op.Add(first, second if alpha == 1 else op.Mul(second, scalar(alpha, first.dtype)))

    return {torch.ops.aten.scalar_tensor.default: scalar, torch.ops.aten.add.Tensor: add}
