import sys

from datafetch import InputTransform


class Travelling(InputTransform):
    """Its op is a method, so the whole transform is pickled for a spawned worker."""

    def per_sample_transform(self):
        return self.knows_too_much

    def per_batch_transform_on_device(self):
        return lambda batch: batch

    def knows_too_much(self, sample):
        return "lightning" in sys.modules or bool(self.callbacks)
