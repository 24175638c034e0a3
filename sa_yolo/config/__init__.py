"""The settings, the model specification and the shipped configs. This package imports only `core`."""

from sa_yolo.config.settings import (
    Augmentation,
    DataSettings,
    LossGains,
    ModelSettings,
    Optimization,
    Settings,
    WandbSettings,
)

__all__ = ["Augmentation", "DataSettings", "LossGains", "ModelSettings", "Optimization", "Settings", "WandbSettings"]
