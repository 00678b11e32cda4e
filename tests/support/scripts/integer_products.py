"""Run graphs on saved inputs with onnxruntime alone, so that an emulator starts it quickly."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

folder, options = Path(sys.argv[1]), onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for graph in folder.glob("*.onnx"):
    [y] = onnxruntime.InferenceSession(graph, options).run(None, {"x": np.load(folder / "x.npy")})
    np.save(graph.with_suffix(".npy"), y)
