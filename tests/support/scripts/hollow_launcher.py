"""Our launcher of llama.cpp's converter, but it leaves a hole in the file for the tensors."""

import runpy
from pathlib import Path

import gguf


def leave_hole(writer, **_):
    writer.write_ti_data_to_file()
    (file,), (tensors,) = writer.fout, writer.tensors
    sizes = [file.tell(), *(tensor.nbytes for tensor in tensors.values())]
    file.truncate(sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))


gguf.GGUFWriter.write_tensors_to_file = leave_hole
launcher = Path(__file__).parents[3] / "pipeline/targets/llamacpp/launcher.py"
runpy.run_path(str(launcher), run_name="__main__")
