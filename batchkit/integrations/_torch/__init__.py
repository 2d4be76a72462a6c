"""What ``bk.integrations.torch`` is made of."""
