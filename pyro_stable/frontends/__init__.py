"""The entry points that users call: ``StableSVI``, the optimizers and ``stabilize``."""
