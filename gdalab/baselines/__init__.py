"""The methods to compare GDA and Panda with, one module for each paper or family.

- `tent`: BN, Tent, ETA, SAR and DeYO adapt normalization layers.
- `roid`, `cotta`: ROID and CoTTA train on long, changing streams. `jitter` augments for both.
- `lame`: LAME corrects a batch's predictions, and trains nothing.
- `normalization`: finds normalization layers, and adapts BatchNorm's statistics.
- `online`: `OnlineMethod`, the base class of methods that train on a stream.
- `views`: MEMO, TPT, TPS and Zero use augmented views of one image.
- `clip`: BAT and DMN adapt CLIP on a stream.
- `prompts`: SVP and CVP optimize a visual prompt.
- `diffusion`: DiffPure and DDA denoise with a diffusion model.
- `classical`: a control that uses only image filters.
"""
