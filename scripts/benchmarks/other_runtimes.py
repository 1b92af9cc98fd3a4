"""The peers: ONNX Runtime's 4-bit products, and llama.cpp's own benchmark."""

import json
import math
import subprocess

import numpy as np
import torch

_BLOCK = 128  # With a float32 scale, 4.25 bits a weight.


class MatMulNBits:
    """One call multiplies `tokens` by a random 4-bit matrix of each (rows, columns), with int8 activations."""

    def __init__(self, shapes, tokens):
        import onnxruntime
        from onnx import TensorProto, helper, numpy_helper

        random, nodes, weights, outputs = np.random.default_rng(0), [], [], []
        self.inputs = {f"x{columns}": random.standard_normal((tokens, columns), np.float32) for _, columns in shapes}
        self.bytes = 0
        for at, (rows, columns) in enumerate(shapes):
            blocks = math.ceil(columns / _BLOCK)
            own = {
                f"codes{at}": random.integers(256, size=(rows, blocks, _BLOCK // 2), dtype=np.uint8),
                f"scales{at}": random.random((rows, blocks), np.float32),
            }
            self.bytes += sum(array.nbytes for array in own.values())
            weights += [numpy_helper.from_array(array, name) for name, array in own.items()]
            settings = {"K": columns, "N": rows, "bits": 4, "block_size": _BLOCK, "accuracy_level": 4}
            nodes.append(
                helper.make_node("MatMulNBits", [f"x{columns}", *own], [f"y{at}"], domain="com.microsoft", **settings)
            )
            outputs.append(helper.make_tensor_value_info(f"y{at}", TensorProto.FLOAT, (tokens, rows)))
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape) for name, x in self.inputs.items()]
        versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(nodes, "products", inputs, outputs, weights)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        model = helper.make_model(graph, opset_imports=versions, ir_version=8).SerializeToString()
        self.session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def __call__(self):
        return self.session.run(None, self.inputs)


def llama_seconds(program, file, *, prompt=0, new_tokens=0, context=0):
    """One of the two, in all. llama-bench warms up first, and chooses no token from the logits."""
    settings = {"-m": file, "-p": prompt, "-n": new_tokens, "-t": torch.get_num_threads(), "-r": 1, "-o": "json"}
    settings["-d"] = context
    command = [program, *(str(word) for pair in settings.items() for word in pair)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result["avg_ns"] / 1e9
