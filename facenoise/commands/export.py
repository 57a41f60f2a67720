from pathlib import Path

from facenoise.errors import require
from facenoise.files import StrPath, require_new
from facenoise.models.backbone_files import load_backbone
from facenoise.models.onnx_export import export_backbone


def export(model: StrPath, output: StrPath) -> float:
    """Write a run's or checkpoint's embedder to a new ONNX file. Returns its relative difference from PyTorch."""
    output = Path(output)
    require(output.suffix.lower() == ".onnx", f"{output} must end in .onnx.")
    require_new(output)
    return export_backbone(load_backbone(Path(model)), output)
