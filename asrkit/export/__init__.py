"""Models for other programs: ONNX for onnx-asr and sherpa-onnx, Transformers and NeMo."""

ONNX, TRANSFORMERS, NEMO = FORMAT_NAMES = ("onnx", "transformers", "nemo")
ONNX_ASR, SHERPA_ONNX = RUNTIMES = ["onnx-asr", "sherpa-onnx"]
