"""An ONNX graph that also does the preprocessing and postprocessing, so that a client needs only an ONNX runtime.

Its functions add nodes through `op`, onnxscript's operator builder. The graph has no control flow.
"""
