"""Dynamic int8 quantisation of an ONNX graph's linear layers. Convolutions stay in float.

A layer becomes what onnxruntime's `quantize_dynamic` makes of it with per-channel scales, without
the three copies of the model that that holds. Each frame is first scaled by its own peak, since
one scale for a whole batch is set by its largest value, and long clips would suffer.
"""

import numpy as np
import onnx_ir as ir

# Without VNNI, x86 sums pairs of 8-bit products in 16 bits, which larger weights would saturate.
LARGEST_WEIGHT = 64
SMALLEST_PEAK = 1e-12  # so that zeros are not divided by zero
IN_FLOAT = "encoder.subsample"  # convolutions, and a projection whose error every block would get


def quantize(graph: ir.Graph) -> None:
    """Quantise `graph` in place. Its nodes must still have the exporter's module names."""
    for node in [*graph]:
        if is_linear_layer(node) and IN_FLOAT not in node.metadata_props.get("namespace", ""):
            quantize_layer(graph, node)


def is_linear_layer(node: ir.Node) -> bool:
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1
    if node.op_type not in ("MatMul", "Gemm") or not is_plain or settings.get("transA"):
        return False
    weight = node.inputs[1]
    return weight is not None and weight.const_value is not None and len(weight.shape or ()) == 2


def quantize_layer(graph: ir.Graph, layer: ir.Node) -> None:
    tape, [x, weight, *bias], [output] = ir.tape.Tape(), layer.inputs, layer.outputs
    assert weight is not None
    assert weight.const_value is not None

    def constant(name: str, value: np.ndarray) -> ir.Value:
        stored = tape.initializer(ir.tensor(value), f"{output.name}.{name}")
        graph.register_initializer(stored)
        return stored

    matrix = weight.const_value.numpy()
    matrix = matrix.T if layer.attributes.get_int("transB") else matrix
    scales = np.maximum(np.abs(matrix).max(0) / LARGEST_WEIGHT, SMALLEST_PEAK)
    integers = np.ascontiguousarray(np.rint(matrix / scales).astype(np.int8))

    peak = tape.op("ReduceMax", [tape.op("Abs", [x]), constant("axis", np.array([-1]))])
    peak = tape.op("Add", [peak, constant("floor", np.array(SMALLEST_PEAK, np.float32))])
    # onnxruntime fuses these operators into one kernel.
    frames, scale, zero = tape.op_multi_out(
        "DynamicQuantizeLinear", [tape.op("Div", [x, peak])], num_outputs=3
    )
    zeros = constant("zero_point", np.zeros(len(scales), np.int8))
    sums = tape.op("MatMulInteger", [frames, constant("weight", integers), zero, zeros])
    sums = tape.op("Cast", [sums], {"to": ir.DataType.FLOAT})
    result = tape.op("Mul", [sums, tape.op("Mul", [scale, constant("scale", scales)])])
    result = tape.op("Mul", [result, peak])
    if bias:
        result = tape.op("Add", [result, *bias])
    ir.convenience.replace_nodes_and_values(graph, layer, [layer], tape.nodes, [output], [result])
