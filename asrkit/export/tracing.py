"""One graph as an ONNX file, which is run and compared with torch."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from asrkit.errors import UserError, first_line
from asrkit.export.graphs import Graph
from asrkit.export.int8 import quantize

log = logging.getLogger(__name__)

OPSET = 18
TRACED, CHECKED = (3, 203), ((1, 37), (2, 640))  # utterances and feature frames
TOLERANCE, INT8_TOLERANCE = 1e-3, 0.3  # relative L2


class Exported:
    def __init__(self, graph: Graph, int8: bool = False) -> None:
        self.graph, self.int8 = graph.eval(), int8
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        try:
            with warnings.catch_warnings(action="ignore"):
                program = torch.onnx.export(
                    graph,
                    graph.example(*TRACED),
                    input_names=[*graph.inputs],
                    output_names=graph.outputs,
                    dynamic_shapes=[*graph.inputs.values()],
                    opset_version=OPSET,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise UserError(
                f"torch cannot export this model ({cause}). Run it with asrkit itself."
            ) from error
        assert program is not None
        self.program = program

    def write(
        self, path: Path, outputs: Sequence[str] = (), about: dict[str, object] | None = None
    ) -> None:
        """Write the graph with only `outputs`, if any are given, and `about` as its metadata."""
        part = self.program.model.clone()
        by_name = {value.name: value for value in part.graph.outputs}
        part.graph.outputs[:] = [by_name[name] for name in outputs or self.graph.outputs]
        part.metadata_props.update({key: str(value) for key, value in (about or {}).items()})
        # float32 is compared first, since int8's tolerance would hide a fault of the exporter.
        self.save(part.clone(), path)
        compare(self.graph, path)
        if self.int8:
            path.with_name(f"{path.name}.data").unlink(missing_ok=True)
            quantize(part.graph)
            NameFixPass()(part)
            self.save(part, path)
            error = compare(self.graph, path, int8=True)
            limit = f"the limit is {INT8_TOLERANCE:.0%}"
            log.info(f"The outputs of {path.name} differ from float32's by {error:.1%}; {limit}")

    def save(self, part: ir.Model, path: Path) -> None:
        """torch puts the weights of a model that nears protobuf's 2 GB into a .data file."""
        RemoveUnusedNodesPass()(part)
        for node in part.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        torch.onnx.ONNXProgram(part, None).save(path)


def compare(graph: Graph, path: Path, *, int8: bool = False) -> float:
    """The largest relative error of an output. One beyond the tolerance is refused."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # or it takes every core of the node
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # so that a model always passes or never does
        examples = [graph.realistic()] if int8 else [graph.example(*sizes) for sizes in CHECKED]
    errors = []
    for inputs in examples:
        expected = dict(zip(graph.outputs, graph(*inputs), strict=True))
        arrays = {name: x.numpy() for name, x in zip(graph.inputs, inputs, strict=True)}
        try:
            found = session.run(None, arrays)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise differs(path, first_line(error), int8) from error
        for output, actual in zip(session.get_outputs(), found, strict=True):
            errors.append(relative_error(actual, expected[output.name].numpy()))
            if not errors[-1] <= (INT8_TOLERANCE if int8 else TOLERANCE):
                raise differs(path, f"its {output.name} differ by {errors[-1]:.1%}", int8)
    return max(errors)


def relative_error(actual: np.ndarray, wanted: np.ndarray) -> float:
    if actual.shape != wanted.shape:
        return np.inf
    # The mean is left out, since it is most of a log-probability and says nothing.
    spread = max(np.linalg.norm(wanted - wanted.mean()), np.float32(1e-6))
    return float(np.linalg.norm(actual - wanted) / spread)


def differs(path: Path, cause: str, int8: bool) -> UserError:
    upgrade = "Upgrade torch, onnxscript and onnxruntime, or run the model with asrkit itself"
    return UserError(
        f"{path.name} does not compute what the model does ({cause}), so nothing is written. "
        f"{'Export it without --int8' if int8 else upgrade}."
    )
