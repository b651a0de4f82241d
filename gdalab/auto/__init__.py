"""`auto`, the recommended method.

- `method`: the `Auto` class. Start here.
- `domain`: shift detection.
- `probes`: what kind of images a classifier reads.
- `restoration`: the network that undoes damage, and `restore_images`.
- `filters`: the repairs that use no network.
"""
