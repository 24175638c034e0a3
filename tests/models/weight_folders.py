"""Weight directories as timm publishes them, for its tiny test models. The weights are random."""

import json
from pathlib import Path


def write_weight_directory(architecture, directory=None, **details):
    """Return the directory, and the model whose weights it holds."""
    import timm
    from safetensors.torch import save_file

    directory = Path(directory or f"{architecture} weights")
    directory.mkdir(parents=True, exist_ok=True)
    model = timm.create_model(architecture).eval()
    save_file(model.state_dict(), directory / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"license": "mit"} | details}
    (directory / "config.json").write_text(json.dumps(config))
    return directory, model
