"""All that knows the private names of a framework. Workers import this layer, so it never imports Lightning."""
