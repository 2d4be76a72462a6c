"""The parts of ``bk.integrations.transformers``."""
