"""The parts of `batchkit.integrations.gluonts`."""
