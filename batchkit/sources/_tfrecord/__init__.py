"""TensorFlow's TFRecord files, read without TensorFlow."""
