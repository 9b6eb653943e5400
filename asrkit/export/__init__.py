"""Models for other programs: ONNX for onnx-asr and sherpa-onnx, Transformers and NeMo."""

ONNX, TRANSFORMERS, NEMO = FORMAT_NAMES = ("onnx", "transformers", "nemo")
LIBRARIES = {TRANSFORMERS: "Transformers", NEMO: "NeMo"}
ONNX_ASR, SHERPA_ONNX = "onnx-asr", "sherpa-onnx"
RUNTIMES = [ONNX_ASR, SHERPA_ONNX]
