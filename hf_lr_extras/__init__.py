"""More learning-rate schedules, fast and safe optimizers, and ESM-2 pretraining for the Hugging Face Trainer."""

import lazy_loader

# The names are listed in __init__.pyi and imported on first use, so that importing the package loads no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
