"""Empty, since we lack this kernel of FlashInfer's. Its sampling tests import the module."""
