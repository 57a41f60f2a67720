"""`facenoise export`: a trained embedder to an ONNX file."""

from pathlib import Path

from facenoise.errors import require
from facenoise.files import StrPath, require_new
from facenoise.models.backbone_files import load_backbone
from facenoise.models.onnx_export import export_backbone
from facenoise.models.provenance import trained_on


def export(model: StrPath, output: StrPath) -> float:
    """Write a trained embedder as an ONNX file, and check the file against PyTorch.

    The file maps `images`, (batch, 3, 112, 112) float32 RGB in [-1, 1], to `embeddings`, (batch, embedding size).

    Args:
        model: A run folder, whose latest checkpoint is used, or a checkpoint.
        output: A new file whose name ends in .onnx.

    Returns:
        The largest distance between its embeddings and PyTorch's on a few test faces, relative to their length.

    Raises:
        UserError: If `output` exists or has another suffix, `model` holds no face embedder, or the distance is 0.001
            or more. Nothing is then written.
    """
    output = Path(output)
    require(output.suffix.lower() == ".onnx", f"{output} must end in .onnx.")
    require_new(output)
    return export_backbone(load_backbone(Path(model)), output, trained_on(Path(model)))
