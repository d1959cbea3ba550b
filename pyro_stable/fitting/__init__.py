"""``StableSVI.check`` and ``StableSVI.fit``, built on top of ``step``."""
